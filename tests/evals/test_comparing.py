import itertools
import re
import signal
import threading

import pytest

from foldrun.evals.comparison import exact_test
from foldrun.evals.history import EvalHistory
from foldrun.evals.results import CaseResult, Setup
from support.model import Reply
from support.project import MODELS

PROFILES = "profiles:\n  other: {default: lab/other-model, fast: lab/other-judge}\n"


def labelled(project, model, names="abcdef", wrong="", column="equals", edited=""):
    rows = "".join(f"{name},TEXT-{name},{'NO' if name in edited else 'YES'}\n" for name in names)
    project.write("evals/labels.csv", f"name,task,{column}\n{rows}")
    project.write("evals/labels.md", "---\nagent: sorter\ncases: rows of evals/labels.csv\n---\n")
    if not (project.root / "agents/sorter").exists():
        project.agent("sorter")
    model.on("sorter", lambda request: "NO" if case_of(request) in wrong else "YES")


def case_of(request):
    return re.search(r"TEXT-(\w)", request.conversation)[1]


def evaluate(project, *args):
    return project.cli("eval", *args, "--json").record


def test_cases_are_matched_by_name_and_an_edited_one_is_no_fix(project, model):
    labelled(project, model, wrong="abc")
    first = evaluate(project, "--against", "last")
    assert "no previous results" in first["notes"][0] and first["against"]["compared"] == 0
    labelled(project, model, names="gedcba", wrong="bcd", edited="c")
    against = evaluate(project, "--against", "last")["against"]
    lists = [against[key] for key in ("fixed", "broken", "added", "removed", "edited")]
    assert lists == [["a"], ["d"], ["g"], ["f"], ["c"]] and len(model.requests) == 12
    replies = [(each["name"], each["before"]["reply"], each["after"]["reply"]) for each in against["changes"]]
    assert replies == [("d", "YES", "NO"), ("a", "NO", "YES")]
    assert (against["before"]["pass_rate"], against["after"]["runs"]) == (0.5, 4)
    assert against["before"]["cost_usd"] == pytest.approx(first["cost_usd"] * 4 / 6) and first["cost_usd"] > 0


def test_a_providers_error_breaks_nothing_and_an_outage_keeps_the_previous_results(project, model):
    labelled(project, model, names="ab")
    evaluate(project)
    model.on("sorter", Reply(status=401))
    report = evaluate(project, "--against", "last")
    assert (report["errors"], report["against"]["errors"], report["against"]["broken"]) == (2, ["a", "b"], [])
    key = project.env.pop("TEST_KEY")
    assert evaluate(project)["errors"] == 2
    project.env["TEST_KEY"] = key
    labelled(project, model, names="ab", wrong="b")
    assert evaluate(project, "--against", "last")["against"]["broken"] == ["b"]


@pytest.mark.parametrize(("down", "fixed", "compared"), [("b", [], 9), ("bc", ["a"], 10)])
def test_an_outage_in_over_a_tenth_of_the_cases_keeps_the_previous_results(
    project, model, down, fixed, compared
):
    labelled(project, model, names="abcdefghij", wrong="a")
    evaluate(project)
    model.on("sorter", lambda request: Reply(status=400) if case_of(request) in down else "YES")
    assert ("results stay" in str(evaluate(project)["notes"])) == bool(fixed)
    model.on("sorter", "YES")
    against = evaluate(project, "--against", "last")["against"]
    assert (against["fixed"], against["compared"]) == (fixed, compared)


def test_an_interrupted_command_does_not_undo_what_another_has_saved(tmp_path):
    slow, quick = EvalHistory(tmp_path, "e.md"), EvalHistory(tmp_path, "e.md")
    slow.add_run("a", 0, "slow")
    quick.add_run("a", 0, "quick")
    quick.save([result(1, 1)], Setup())
    slow.save(None, Setup())
    history = EvalHistory(tmp_path, "e.md")
    assert (history.last.cases, history.runs_of("a", 0)) == ([result(1, 1)], ["slow", "quick"])


def test_labels_that_a_spreadsheet_has_respelt_are_still_compared(project, model):
    labelled(project, model)
    project.write("evals/labels.csv", "name,task,field v\na,TEXT-a,true\nb,TEXT-b,5.0\nc,TEXT-c,true\n")
    values = {"a": "false", "b": "5", "c": '"true"'}
    model.on("sorter", lambda request: f'{{"v": {values[case_of(request)]}}}')
    evaluate(project)
    project.write("evals/labels.csv", "name,task,field v\na,TEXT-a,TRUE\nb,TEXT-b,5\nc,TEXT-c,TRUE\n")
    values["a"] = "true"
    against = evaluate(project, "--against", "last")["against"]
    assert [against[key] for key in ("fixed", "broken", "edited", "compared")] == [["a"], [], ["c"], 2]


@pytest.mark.parametrize("option", ["output: json", "verify: contains: 1"])
def test_reuse_gives_a_failed_step_no_second_chance(project, model, option):
    project.flow(f"1. [[a]]\n   {option}\n")
    project.write("evals/e.md", "---\nflow: main\n---\n## x\nexpect:\n- equals: [1]\n")
    model.on("a", "[1]")
    evaluate(project)
    model.on("a", "just prose")
    (change,) = evaluate(project, "--against", "last")["against"]["changes"]
    assert change["after"]["reply"].endswith("\njust prose")
    model.on("a", "[1]")
    paid = len(model.requests)
    report = evaluate(project, "--against", "last", "--reuse")
    assert (report["failed"], report["against"]["fixed"], len(model.requests)) == (1, [], paid)


@pytest.mark.parametrize(("option", "check"), [("verify: judge: polite", "ran: a"), ("", "judge: polite")])
def test_reuse_asks_a_judge_again_if_it_gave_no_verdict(project, model, option, check):
    project.flow(f"1. [[a]]\n   {option}\n")
    project.write("evals/e.md", f"---\nflow: main\n---\n## x\nexpect:\n- {check}\n")
    model.on(None, "Who can say?")
    assert evaluate(project)["errors"] == 1
    model.on(None, "PASS")
    assert evaluate(project, "--reuse")["passed"] == 1


def test_only_a_case_that_did_not_pass_keeps_its_copy_of_the_workspace(project, model):
    labelled(project, model, names="ab", wrong="b", column="run")
    project.write("evals/labels.csv", "name,task,run\na,TEXT-a,grep YES\nb,TEXT-b,grep YES\n")
    passed, failed = evaluate(project)["evals"][0]["cases"]
    assert passed["status"] == "passed"
    assert [copy.parent.name for copy in project.root.glob(".foldrun/runs/*/test")] == [failed["run"]]


def test_a_case_that_opens_no_file_copies_none_but_is_still_offered_them(project, model):
    labelled(project, model, names="a", wrong="a")
    evaluate(project)
    project.write("storage/notes.md", "A note.")
    assert evaluate(project)["failed"] == 1
    assert ["open_document" in request.tools for request in model.requests] == [False, True]
    assert not list(project.root.glob(".foldrun/runs/*/test"))


def test_an_interrupted_eval_is_no_baseline_but_its_replies_are_reused(project, model):
    labelled(project, model, names="abcdefghi")
    evaluate(project)
    project.agent("sorter", body="Changed.")
    hold, ninth = threading.Event(), threading.Event()

    def answer(request):
        if case_of(request) == "i":  # it starts only once `a` has finished
            ninth.set()
        return "NO" if case_of(request) == "a" else Reply("YES", hold=hold)

    model.on("sorter", answer)
    process = project.start("eval")
    assert ninth.wait(30)
    process.send_signal(signal.SIGINT)
    outcome = project.finish(process)
    assert outcome.code == 130 and "--reuse" in outcome.err
    hold.set()
    labelled(project, model, names="abcdefghi")
    report = evaluate(project, "--against", "last", "--reuse")
    assert (report["against"]["broken"], report["against"]["compared"]) == (["a"], 9)


def test_each_eval_keeps_its_own_results_through_a_prune(project, model):
    labelled(project, model, names="ab")
    project.write("evals/second.md", project.read("evals/labels.md"))
    evaluate(project)
    labelled(project, model, names="ab", wrong="a")
    evaluate(project, "labels")
    assert len(project.drive("runs", "--prune", "0.001s").record["removed"]) == 6
    assert evaluate(project, "--against", "last", "--reuse")["against"]["broken"] == ["second: a"]
    assert len(model.requests) == 10


def test_repeats_are_separate_samples_under_reuse(project, model):
    labelled(project, model, names="a")
    model.on("sorter", "YES", "NO", "YES")
    first = evaluate(project, "--repeat", "2")
    for paid in (1, 0):
        before = len(model.requests)
        report = evaluate(project, "--repeat", "3", "--reuse", "--against", "last")
        (case,) = report["evals"][0]["cases"]
        assert (case["passes"], case["varies"], case["reply"]) == (2, True, "NO")
        assert len(model.requests) - before == paid
    after = report["against"]["after"]
    assert (report["cost_usd"], after["seconds"]) == (0, None)
    assert after["cost_usd"] == pytest.approx(first["cost_usd"] / 2)
    codes = [
        project.cli("eval", "--repeat", "2", "--reuse", "--min-pass", p).code for p in ("50%", "51%", "0.5")
    ]
    assert codes == [0, 1, 2]


def test_reuse_pays_only_for_the_changed_step_and_its_judge(project, model):
    project.flow("1. [[a]]\n2. [[b]]\n")
    project.write("evals/e.md", "---\nflow: main\n---\n## x\nexpect:\n- judge: polite\n")
    model.on(None, "PASS")
    evaluate(project)
    assert evaluate(project, "--reuse")["cost_usd"] == 0
    project.agent("b", body="Changed.")
    model.on("b", "new")
    evaluate(project, "--reuse")
    assert model.order == ["a", "b", None, "b", None]


def test_both_sides_have_the_same_judge_whose_cost_is_apart(project, model):
    prices = {name: {"input": 1, "output": 1} for name in (*MODELS.values(), "other-model", "other-judge")}
    project.provider(front=PROFILES, name="lab", prices=prices)
    labelled(project, model, names="a", column="judge")
    model.on("sorter", lambda request: request.model)
    model.on(None, lambda request: "FAIL" if "other-model" in request.conversation else "PASS")
    report = evaluate(project, "--against", "other", "--model", "max")
    assert {request.model for request in model.of("sorter")} == {MODELS["max"], "other-model"}
    assert [request.model for request in model.of(None)] == [MODELS["fast"]] * 2
    before = report["against"]["before"]
    assert report["against"]["fixed"] == ["a"] and before["label"] == "profile other"
    assert before["cost_usd"] == before["judges_usd"] == pytest.approx(report["cost_usd"] / 4)
    outcome = project.cli("eval", "--against", "typo")
    assert outcome.code == 2 and "no profile" in outcome.err and len(model.requests) == 4


def test_a_model_reaches_every_agent_but_no_judge(project, model):
    project.agent("rescuer", "model: fast")
    project.flow("1. [[b]]\n   verify: contains: NEVER\n   on-fail: [[rescuer]]\n", "inner")
    project.flow("1. [[a]]\n   model: fast\n   verify: judge: polite\n2? [[flow:inner]]\n")
    project.write("evals/e.md", "---\nflow: main\n---\n## x\nexpect:\n- ran: rescuer\n")
    model.on(None, "PASS")
    project.drive("eval", "--model", "some-id")
    models = {request.agent: request.model for request in model.requests}
    assert models == dict.fromkeys(["a", "b", "rescuer"], "some-id") | {None: MODELS["fast"]}


def test_replies_stay_text_on_the_terminal_and_the_page(project, model):
    labelled(project, model, names="a")
    evaluate(project)
    model.on("sorter", "<script>alert(1)</script>\x1b]0;title\x07\nfixed b")
    outcome = project.cli("eval", "--against", "last", "--html", "out/report.html")
    assert re.search(r"BROKE a\n +before +YES\n +now +<script>.*\\x1b.*\n {20}fixed b", outcome.out)
    assert re.search(r"last +100% \(1 of 1\) +\$0\.\d+ +\d", outcome.out) and "within chance" in outcome.out
    page = project.read("out/report.html")
    assert "&lt;script&gt;" in page and "<script" not in page and "\x1b" not in page + outcome.out


def result(passes, runs):
    return CaseResult(name="", line=1, status="passed", problems=[], passes=passes, failures=runs - passes)


@pytest.mark.parametrize(("fixed", "broken", "p_value"), [(0, 0, 1), (5, 0, 2 / 32), (1, 9, 22 / 1024)])
def test_with_one_run_a_side_the_test_is_the_sign_test(fixed, broken, p_value):
    passed, failed = result(1, 1), result(0, 1)
    pairs = [(failed, passed)] * fixed + [(passed, failed)] * broken + [(passed, passed)] * 50
    assert exact_test(pairs)[0] == pytest.approx(p_value)


def test_with_repeats_it_agrees_with_trying_every_shuffle():
    cases = [((0, 3), (3, 3)), ((1, 1), (2, 4)), ((1, 4), (2, 2))]
    draws = [
        [sum(drawn) for drawn in itertools.combinations([1] * (a + b) + [0] * (m + n - a - b), n)]
        for (a, m), (b, n) in cases
    ]
    totals = list(map(sum, itertools.product(*draws)))
    mean = sum(totals) / len(totals)
    as_far = sum(abs(total - mean) >= abs(7 - mean) for total in totals) / len(totals)
    assert exact_test((result(*before), result(*after)) for before, after in cases)[0] == pytest.approx(
        as_far
    )
