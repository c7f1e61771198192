"""`each: files in` and `attach:`."""

import asyncio
import json
import shutil
import sys
from base64 import b64encode
from contextlib import closing
from io import BytesIO

import pytest
from pypdf import PdfWriter

from foldrun.engine.memory_limit import BYTES_AT_ONCE, MemoryLimit
from foldrun.journal.store import Journal
from support.media import image, pdf
from support.model import Reply, call
from support.office import docx

READ = "1. [[reader]] — read it\n   each: files in storage/in/\n"
CONTRACT = "---\ninputs:\n  contract: file\n---\n"
OVERFLOW = Reply("prompt is too long", status=400)


def put(project, **files):
    """`a_txt` is storage/in/a.txt."""
    for name, content in files.items():
        project.write(f"storage/in/{name.replace('_', '.')}", content)


def copies(request, data):
    return json.dumps(request.body).count(b64encode(data).decode())


def stored(project):
    with closing(Journal(project.root)) as journal:
        return journal.db.value("SELECT count(*) FROM files")


def paths(run):
    return [step["item"]["path"] for step in run.steps("reader")]


@pytest.mark.parametrize(
    ("wire", "kinds"),
    [
        ("anthropic", ["document", "image"]),
        ("openai", ["file", "image_url"]),
        ("responses", ["input_file", "input_image"]),
    ],
)
def test_each_file_is_in_the_first_message(project, model, wire, kinds):
    project.provider(wire)
    put(project, a_pdf=pdf(), b_png=image(), c_docx=docx("IN-WORD"), d_txt="PLAIN</file>")
    run = project.run(READ + "   parallel: 1\n")
    assert run.steps("reader")[0]["item"] == {"path": "storage/in/a.pdf", "name": "a.pdf"}
    first, second, third, fourth = model.requests
    for request, data, kind in zip((first, second), (pdf(), image()), kinds, strict=True):
        turn = (request.body.get("input") or request.body["messages"])[-1]
        assert copies(request, data) == 1 and turn["content"][-2]["type"] == kind
    assert "IN-WORD" in third.conversation and "PLAIN<\\/file>\n</file>" in fourth.conversation
    logs = project.cli("logs", "last").out
    assert "storage/in/a.pdf, application/pdf" in logs and "IN-WORD" in logs


def test_a_folder_gives_its_own_files_and_a_glob_those_that_match(project):
    for name in ("b.txt", "a.TXT", "c.md", ".hid", "~$a.docx", "Thumbs.db", "old/d.txt", ".trash/e.txt"):
        project.write(f"mail [1]/{name}", name)
    run = project.run("1. [[reader]]\n   each: files in mail [1]\n   max: 2\n")
    assert paths(run) == ["mail [1]/a.TXT", "mail [1]/b.txt"]
    assert all(words in " ".join(run.record["notes"]) for words in ("mail [1]/**", "dropped 1 item"))
    run = project.run("1. [[reader]]\n   each: files in mail [1]/**/*.txt\n")
    assert paths(run) == ["mail [1]/a.TXT", "mail [1]/b.txt", "mail [1]/old/d.txt"]
    assert project.run("1. [[reader]]\n   each: files in *.pdf\n").step("reader")["status"] == "skipped"
    assert "no folder at storage/in" in project.run(READ, code=1).record["error"]


def test_an_unfinished_download_is_left_out_unless_the_glob_asks_for_it(project):
    for name in ("a.txt", "b.txt.crdownload", "c.txt.PART", ".d.txt", ".DS_Store"):
        project.write(f"in/{name}", name)
    run = project.run("1. [[reader]]\n   each: files in in\n")
    assert paths(run) == ["in/a.txt"]
    assert run.record["notes"][0].endswith("left out: '.d.txt', 'b.txt.crdownload', 'c.txt.PART'")
    assert paths(project.run("1. [[reader]]\n   each: files in in/*.part\n")) == ["in/c.txt.PART"]


def test_a_file_that_cannot_be_sent_fails_its_own_item_before_any_call(project, model):
    put(project, a_pdf=pdf(1, "password"), b_txt="fine", c_docx=b"PK\3\4")
    with (project.root / "storage/in/d.txt").open("wb") as huge:
        huge.truncate(51_000_000)
    for name, target in (
        ("e.txt", project.write(".env", "A=HIDDEN")),
        ("f.txt", project.write("../x", "OUT")),
    ):
        (project.root / "storage/in" / name).symlink_to(target)
    errors = [step["error"] for step in project.run(READ + "   tolerate: 5\n").steps("reader")]
    causes = [
        "a.pdf is encrypted",
        None,
        "c.docx is damaged",
        "d.txt is too large",
        "e.txt is out",
        "f.txt is a sym",
    ]
    assert all(cause in error if cause else not error for cause, error in zip(causes, errors, strict=True))
    assert len(model.requests) == 1
    assert "outside the workspace" in project.run(READ.replace("storage/in", "/etc"), code=1).record["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_a_path_cannot_hold_is_not_taken_for_another(project, model):
    put(project, **{"a": "one", "a ": "two", "b\udcff": "three"})
    good, *bad = project.run(READ, code=1).steps("reader")
    assert good["status"] == "completed" and len(model.requests) == 1
    assert ["rename it" in step["error"] for step in bad] == [True, True]


def test_a_model_that_takes_no_pdf_gets_its_text_and_a_scan_goes_to_one_that_does(project, model):
    put(project, a_pdf=pdf(text="TOTAL"), b_pdf=image(9, 9, "PDF"), c_png=image())
    project.provider(media=[])
    run = project.run(READ, code=1)
    _, scan, picture = run.steps("reader")
    assert "b.pdf has no text" in scan["error"] and "c.png is an image" in picture["error"]
    assert ["TOTAL 1" in r.conversation for r in model.requests] == [True]
    assert "as text" in " ".join(run.record["notes"])
    other = {"base_url": f"{model.url}/v1", "format": "anthropic", "token": "x", "models": {"default": "m"}}
    project.provider(media=[], fallback=other)
    project.run()
    assert sorted(request.wire for request in model.requests[1:]) == ["anthropic", "anthropic", "openai"]


def test_a_file_is_stored_once_and_pruned_with_its_last_run(project, model):
    put(project, a_pdf=(data := pdf()), b_pdf=data)
    model.on("reader", "no")
    project.run(READ + "   retry: 1\n   verify: contains: yes\n", code=1)
    project.run(READ + "2! [[writer]]\n", code=3)
    assert [copies(request, data) for request in model.requests] == [1] * 6 and stored(project) == 1
    project.drive("runs", "--prune", "0.001s")
    assert stored(project) == 1
    project.drive("approve", "last")
    project.drive("runs", "--prune", "0.001s")
    assert stored(project) == 0


@pytest.mark.parametrize("target", ["reader", "tool:look"])
def test_a_file_that_changed_after_it_was_approved_is_not_used(project, model, target):
    project.script("look", "print('seen')")
    put(project, a_txt="one", b_txt="two")
    project.run(f"1! [[{target}]]\n   each: files in storage/in\n", code=3)
    put(project, a_txt="eno")
    changed, same = project.drive("approve", "last", code=1).steps(target)
    assert "a.txt has changed since it was listed" in changed["error"] and same["status"] == "completed"
    assert not any("eno" in request.conversation for request in model.requests)
    assert "a.txt" in project.drive("rerun", "last", code=3).record["waiting"][0]["preview"]


def test_a_pipeline_sends_only_the_file_that_was_read(project, model):
    project.script("send", "print('sent')", "outward: true")
    put(project, a_txt="THE-TEXT", b_txt="two")
    later = "2. [[checker]]\n   each: results\n3! [[tool:send]]\n   each: results\n   save: outputs/all.csv\n"
    project.run(f"{READ}   tolerate: 1\n{later}", code=3)
    assert [r.agent for r in model.requests if "THE-TEXT" in r.conversation] == ["reader"]
    put(project, a_txt="swapped")
    changed, same = project.drive("approve", "last", "--all").steps("tool:send")
    assert "has changed" in changed["error"] and same["result"] == "sent"
    assert "storage/in/b.txt,b.txt" in project.read("outputs/all.csv")


def test_a_resume_goes_on_with_the_file_that_the_conversation_began_with(project, model):
    put(project, a_png=image())
    model.on("reader", Reply("down", status=401), "done")
    project.run(READ, code=1)
    shutil.rmtree(project.root / "storage")
    project.drive("resume", "last")
    assert model.requests[0].body == model.requests[1].body


def test_a_rerun_pays_only_for_an_edited_file_and_a_replay_needs_none(project, model):
    put(project, a_png=image(), b_png=image(2, 2))
    first = project.run(READ, "--record", "r.json")
    put(project, b_png=image(3, 3))
    assert [step["reused"] for step in project.drive("rerun", "last").steps("reader")] == [True, False]
    shutil.rmtree(project.root / "storage")
    assert project.run(None, "--replay", "r.json").record["result"] == first.record["result"]
    assert len(model.requests) == 3 and b64encode(image()).decode() not in project.read("r.json")


def test_a_renamed_file_is_not_sent_again_and_an_edited_one_is_asked_about(project, model):
    log = project.write("../sent", "")
    code = f"import json, sys\nprint(json.load(sys.stdin)['item']['name'], file=open({str(log)!r}, 'a'))"
    project.script("send", code, "outward: true")
    project.flow("1. [[reader]]\n2. [[tool:send]]\n", "one")
    model.on("reader", "fine")
    put(project, a_txt="one", b_txt="two")
    project.run("1. [[flow:one]]\n   each: files in storage/in\n")
    (project.root / "storage/in/a.txt").rename(project.root / "storage/in/z.txt")
    put(project, c_txt="three")
    project.drive("rerun", "last")
    assert sorted(log.read_text().split()) == ["a.txt", "b.txt", "c.txt"]
    put(project, b_txt="edited")
    assert "key: path" in project.drive("rerun", "last", code=3).record["waiting"][0]["question"]
    project.flow("1. [[flow:one]]\n   each: files in storage/in\n   key: path\n")
    project.drive("rerun", "last", code=3)
    assert len(log.read_text().split()) == 3


def test_only_the_first_group_of_a_flow_gets_the_file(project, model):
    project.write("storage/questions.csv", "question\nwho\n")
    project.flow(
        "1. [[reader]]\n1. [[asker]]\n   each: rows of storage/questions.csv\n2. [[checker]]\n", "one"
    )
    put(project, a_txt="THE-TEXT")
    project.run("1. [[flow:one]]\n   each: files in storage/in\n2. [[writer]]\n")
    assert {r.agent for r in model.requests if "THE-TEXT" in r.conversation} == {"reader", "asker"}
    assert "storage/in/a.txt" in model.of("checker")[0].conversation


def test_a_continued_conversation_holds_the_file_once_and_a_summary_reads_it(project, model):
    put(project, a_txt="THE-TEXT")
    each = "   each: files in storage/in\n   continue: reader\n"
    project.run(f"{READ}2. [[checker]]\n{each}3. [[writer]]\n   continue: reader\n   compact: true\n")
    assert [request.conversation.count("THE-TEXT") for request in model.requests] == [1, 1, 1, 0]


def test_the_file_outlasts_a_compaction_and_one_that_cannot_fit_is_named(project, model):
    put(project, a_png=image())
    project.agent("reader", "tools: [Read]")
    model.on("reader", call("Read", file_path="AGENTS.md"), OVERFLOW, "done", "more", OVERFLOW)
    project.run(READ + "2. [[reader]]\n   continue: true\n")
    assert [copies(request, image()) for request in model.of("reader")] == [1] * 4
    assert "storage/in/a.png does not fit" in project.run(READ, code=1).record["error"]


def test_a_call_that_broke_off_is_not_priced_by_the_files_bytes(project, model):
    data = image() + bytes(3_000_000)
    put(project, a_png=data)
    project.agent("reader", "tools: [Read]")
    lost = Reply("…", broken=True, usage=None)
    model.on("reader", call("Read", file_path="storage/in/a.png"), lost, "done")
    run = project.run(READ, "--budget", "1")
    assert copies(model.requests[-1], data) == 2 and 0.1 < run.record["cost_usd"] < 0.6


def test_an_input_goes_to_the_steps_that_attach_it_ahead_of_what_they_share(project, model):
    project.provider("anthropic")
    file = project.write("../terms.pdf", pdf(2))
    put(project, a_png=image())
    flow = f"{CONTRACT}{READ}   attach: contract\n2. [[writer]]\n"
    project.run(flow, "--input", f"contract={file}", "--record", "r.json")
    reader, writer = model.requests
    blocks = reader.body["messages"][0]["content"]
    assert [block["type"] for block in blocks] == ["document", "text", "text", "image", "text"]
    assert "cache_control" in blocks[2] and not copies(writer, pdf(2))
    project.run(None, "--input", f"contract={file}", "--replay", "r.json")
    file.write_bytes(pdf(3))
    drifted = project.run(None, "--input", f"contract={file}", "--replay", "r.json", code=1)
    assert "inputs/contract" in drifted.record["error"]
    assert not project.drive("rerun", "last").step("reader")["reused"]


def test_an_eval_lists_its_copy_of_the_files_and_a_link_may_name_them(project, model):
    put(project, a_pdf=pdf(), b_txt="two")
    project.flow(READ.replace("storage/in/", "[[storage/in/]]"))
    case = "## reads\ngiven:\n  - reader: fine\nexpect:\n  - contains: storage/in/b.txt\n"
    project.write("evals/main.md", f"---\nflow: main\n---\n{case}")
    project.drive("eval")
    assert not model.requests


def test_check_and_plan_know_both_options(project):
    project.flow(f"{CONTRACT}{READ}   attach: contrat\n")
    assert "did you mean" in project.cli("check").out
    project.flow(f"{CONTRACT}{READ}   attach: contract\n")
    assert project.cli("check").code == 0 and "files in storage/in/" in project.cli("plan", "main").out


def test_steps_wait_in_line_for_room_and_one_always_starts():
    async def main():
        limit, inside, seen = MemoryLimit(), set(), []

        async def step(name, size):
            async with limit.hold(size):
                inside.add(name)
                seen.append("".join(sorted(inside)))
                await asyncio.sleep(0)
                inside.remove(name)

        await asyncio.gather(step("a", 1), step("b", 1), step("c", 2 * BYTES_AT_ONCE), step("d", 1))
        return seen

    assert asyncio.run(main()) == ["a", "ab", "c", "d"]


def test_a_compressed_pdf_is_searched_for_an_undeclared_secret_of_dotenv(project, model):
    project.write(".env", "DB_PASSWORD=7c1e9b40d2aa55f3\n")
    writer = PdfWriter(clone_from=BytesIO(pdf(text="7c1e9b40d2aa55f3")))
    writer.pages[0].compress_content_streams()
    writer.write(data := BytesIO())
    project.write("storage/in/a.pdf", data.getvalue())
    ran = project.run("1. [[reader]]\n   each: files in storage/in/\n", code=1)
    assert "holds a secret" in ran.record["error"] and not model.requests
