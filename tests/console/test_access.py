import shutil
from contextlib import closing
from pathlib import Path

import httpx

from foldrun.journal.store import Journal
from support.history import add_run
from support.model import Reply
from support.served import Served


def test_pages_show_only_what_the_caller_may_see(project, sign_in_link):
    project.flow("1! [[payer]]\n", "payroll")
    project.flow("1. [[ghost]]\n", "broken")
    hidden = project.drive("run", "payroll", code=3).record["id"]
    own = project.run("1! [[writer]]\n", code=3).record["id"]
    token = project.cli("token", "create", "narrow", "--scope", "read", "--flow", "main").out.strip()
    shared = ["/", "/console/flows", "/console/waiting", "/console/flows/main", f"/console/runs/{own}"]
    parts = ("", "/step?key=payer", "/instances?key=payer")
    private = ["/console/flows/payroll", *(f"/console/runs/{hidden}{part}" for part in parts)]
    with httpx.Client(base_url=sign_in_link.partition("/sign-in")[0], trust_env=False) as client:
        for path in shared + private:
            refused = client.get(path)
            assert (refused.status_code, "signed out" in refused.text) == (401, True)

        narrow = {"authorization": f"Bearer {token}"}
        assert [client.get(path, headers=narrow).status_code for path in private] == [403] * 4
        for path in shared:
            shown = client.get(path, headers=narrow)
            assert shown.status_code == 200
            assert "default-src 'self'" in shown.headers["content-security-policy"]
            assert [
                word
                for word in ("payroll", "ghost", hidden, "data-post", "data-flow", "data-action")
                if word in shown.text
            ] == []

        client.post(sign_in_link)
        assert client.get("/console/waiting").text.count('value="approve"') == 2
        assert 'value="root/writer" selected' in client.get(f"/console/runs/{own}").text
        assert "ghost" in client.get("/console/flows/broken").text
        wrong = ["/console/runs/ffffffffffff", "/console/flows/none", "/?before=x"]
        assert [client.get(path).status_code for path in wrong] == [404, 404, 400]


def test_trigger_fires_are_listed(project, sign_in_link):
    project.flow("---\ntrigger: webhook\n---\n1. [[writer]]\n")
    token = project.cli("token", "create", "hook", "--scope", "run", "--scope", "read").out.strip()
    base, headers = sign_in_link.partition("/sign-in")[0], {"authorization": f"Bearer {token}"}
    with httpx.Client(base_url=base, headers=headers, trust_env=False) as client:
        assert client.post("/hooks/main", content="go").is_success
        assert "webhook" in client.get("/console/waiting").text.partition("Recent trigger fires")[2]


def test_a_used_link_leads_its_browser_in_and_tells_another_what_to_do(sign_in_link):
    with httpx.Client(trust_env=False) as browser:
        browser.post(sign_in_link)
        again = browser.get(sign_in_link)
    assert (again.status_code, again.headers["location"], again.cookies) == (303, "/", {})
    other = httpx.get(sign_in_link, trust_env=False)
    assert (other.status_code, other.cookies) == (401, {})
    assert "text/html" in other.headers["content-type"]
    assert "link is used" in other.text
    assert "foldrun token link" in other.text


def test_the_lists_say_in_plain_words_how_the_last_run_ended(project, sign_in_link):
    project.flow("1. [[writer]]\n", "idle")
    project.run("1. [[writer]]\n")
    project.script("post", "raise SystemExit('no')")
    project.run("1. [[tool:post]]\n", code=1)
    with httpx.Client(base_url=sign_in_link.partition("/sign-in")[0], trust_env=False) as client:
        client.post(sign_in_link)
        idle, main = client.get("/console/flows").text.split('<a class="card"')[1:]
        assert ("No runs yet" in idle, "pill failed" in main) == (True, True)
        assert "step 1 (post)" in client.get("/").text


def test_a_status_is_asked_for_in_the_pages_own_words(project):
    run = project.run("1! [[writer]]\n", code=3).record["id"]
    with Served(project) as served:
        assert [run in served.get(f"/?status={word}").text for word in ("waiting", "parked")] == [True, True]
        wrong = served.get("/?status=asleep")
    assert (wrong.status_code, "waiting" in wrong.text, "parked" in wrong.text) == (400, True, False)


def test_a_runs_page_names_no_file_behind_a_link(project):
    run = project.run("1. [[writer]]\n").record
    project.write("private/salaries.txt", "x")
    shutil.rmtree(run["outputs"], ignore_errors=True)
    Path(run["outputs"]).parent.mkdir(parents=True, exist_ok=True)
    Path(run["outputs"]).symlink_to(project.root / "private")
    project.cli("status", "--html", "run.html")
    assert "salaries" not in project.read("run.html")


def test_a_follower_does_not_show_the_error_of_a_flow_that_the_token_may_not_read(project, model):
    model.on("payer", Reply("SALARIES are missing", status=400))
    project.script("page", "print('paged')")
    project.flow("1. [[payer]]\n", "payroll")
    project.flow("---\nafter: [[payroll]]\non: failed\n---\n1. [[tool:page]]\n2. [[medic]]\n")
    with Served(project) as served:
        served.until(served.start("payroll"), "failed")
        model.wait_for("medic")
        run = served.until(served.get("/runs?flow=main").json()[0]["id"], "completed")["id"]
        parts = ("", "/steps/medic", "/steps/tool:page", "/step?key=medic")
        with_task = [
            *(f"/console/runs/{run}{part}" for part in parts),
            f"/runs/{run}/report",
            f"/runs/{run}/stream",
        ]
        others = ["/", "/runs", f"/runs/{run}", "/fires", "/console/flows/main", "/console/waiting"]

        def telling(paths, token):
            answers = {path: served.get(path, token=token).raise_for_status() for path in paths}
            return [path for path, answer in answers.items() if "SALARIES" in answer.text]

        narrow = served.new_token("narrow", "read", flows=["main"])
        assert telling(with_task + others, narrow) == []
        with closing(Journal(project.root)) as journal:
            old = add_run(journal, by="after", task="SALARIES")  # format 1 did not store the earlier run
        assert telling(["/runs", f"/console/runs/{old}"], narrow) == []
        assert served.get("/runs?q=salaries", token=narrow).json() == []
        assert telling(with_task, served.new_token("both", "read", flows=["main", "payroll"])) == with_task
