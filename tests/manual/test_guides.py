"""Each guide, followed from top to bottom."""

import json
import os
import re

import httpx
import pytest
import yaml
from manual.stand_ins import free_port, naming, needs_jq, workbook

from support.channel import Channel
from support.examples import use_scripted_model
from support.served import Served
from support.shell import git, needs_sandbox


def assert_still_clean(project):
    """A guide edits an example, and must not leave its checks or evals broken."""
    for command in (["check", "--strict"], ["eval"]):
        assert (outcome := project.cli(*command)).code == 0, str(outcome)


def read_sample(request):
    total = 14300 if "ondreth" in request.conversation else 264
    return json.dumps({"supplier": "Acme", "date": "2026-03-03", "net": total, "tax": 0, "total": total})


@needs_jq
@pytest.mark.manual("docs/guides/documents.md")
def test_a_folder_of_documents(page, project, model):
    def table():
        return [(row["total"], row["status"]) for row in workbook(project, "outputs/invoices.xlsx")]

    model.on("reader", read_sample)
    page.sh("foldrun init")
    page.sh("cd books")
    assert "for 3 items, from 2" in page.sh("--sample").err
    assert len(model.requests) == 2 and not (project.root / "outputs/invoices.xlsx").exists()
    page.sh("--budget")
    assert table() == [(264, "completed"), (14300, "completed"), (264, "completed")]
    page.sh("rerun last")
    page.sh("approve last")
    assert model.order[5:] == ["checker"]
    assert table() == [(264, "skipped"), (14300, "completed"), (264, "skipped")]
    assert "RESULT-checker" in workbook(project, "outputs/invoices.xlsx")[1].values()
    assert_still_clean(project)


@pytest.mark.manual("docs/guides/recurring.md")
def test_a_recurring_job(page, project, model):
    for agent in ("reader", "writer"):
        model.on(agent, naming("Refunds", "offline"))
    page.sh("foldrun init")
    page.sh("cd news")
    page.sh("run digest")
    page.sh("run digest")
    assert model.order == ["reader"] * 3 + ["writer"]
    page.sh("echo")
    page.sh("run digest")
    assert model.order[4:] == ["reader", "writer"]
    assert project.read("storage/channel.md") == "about Refunds\n\nabout offline\n\n"
    page.sh("forget digest")
    with Served(project, *page.arguments("foldrun serve")) as served:
        assert "0 9 * * mon-fri" in served.get("/console/flows/digest").text
        served.until(served.start("digest"), "completed")
    assert project.read("storage/channel.md").count("about offline") == 2
    assert_still_clean(project)


@needs_sandbox
@pytest.mark.manual("docs/guides/review.md")
def test_review_in_ci(page, project, model):
    (project.root / "AGENTS.md").unlink()
    project.write("README.md", "Ours.\n")
    git(project.root, "init -b main")
    page.sh("foldrun init")
    assert project.read("README.md") == "Ours.\n"
    use_scripted_model(project)
    for command in (
        "add .",
        "commit -m start",
        "update-ref refs/remotes/origin/main main",
        "switch -c change",
    ):
        git(project.root, command)
    project.write("pay.py", "total = net * 0.2\n")
    git(project.root, "add pay.py")
    git(project.root, "commit -m tax")
    blocker = {"severity": "blocker", "where": "pay.py:1", "problem": "It is only the tax."}
    model.on("lead", *(json.dumps({"summary": "Read.", "findings": found}) for found in ([], [blocker])))
    page.sh("run review")
    assert page.sh("cat outputs").out.startswith("## No blockers")
    assert "+total = net * 0.2" in model.of("security")[0].text

    page.save_files()
    gh = project.write(
        project.home / "bin/gh", '#!/bin/sh\n{ echo "$GH_TOKEN $3"; cat "$5"; } > "$HOME/posted"\n'
    )
    gh.chmod(0o755)
    _, _, *steps = yaml.safe_load(project.read(".github/workflows/review.yml"))["jobs"]["review"]["steps"]
    project.env |= {"PATH": f"{gh.parent}{os.pathsep}{project.env['PATH']}", "GITHUB_BASE_REF": "main"}
    codes = []
    for step in steps:
        project.env |= {name: "7" if name == "PR" else f"made-up-{name}" for name in step.get("env", ())}
        codes.append(page.execute(step["run"]).code)
    assert codes == [0, 0, 1] and len(model.of("lead")) == 2
    assert (project.home / "posted").read_text().startswith("made-up-GH_TOKEN 7\n## Changes needed")


@pytest.mark.manual("docs/guides/approvals.md")
def test_approvals_for_a_team(page, project, model):
    model.on("replier", naming("address", "Saturdays"))
    page.swap("https://flows.example.com", address := f"http://127.0.0.1:{(port := free_port())}")
    page.sh("foldrun init")
    page.sh("cd support")
    with Channel() as chat, httpx.Client(base_url=address, trust_env=False, follow_redirects=True) as browser:
        page.swap("slack://TOKEN_A/TOKEN_B/TOKEN_C", chat.url)
        with Served(project, *page.arguments("foldrun serve"), "--port", port) as served:
            token = page.sh("token create").out.strip()
            link = re.search(r"http\S+", page.sh("token link").out)[0]
            assert "support-lead" in browser.post(link, headers={"accept": "text/html"}).text
            page.sh("run replies")
            run = project.status()
            assert [f"{address}/console/runs/{run['id']}" in text for text in chat.texts] == [True]
            assert "about Saturdays" in browser.get("/console/waiting").text
            gates = sorted(run["waiting"], key=lambda gate: gate["step"])
            for verb, gate in zip(("approve", "reject"), gates, strict=True):
                served.post(f"/runs/{run['id']}/{verb}", {"gate": gate["id"]}, token=token).raise_for_status()
            served.until(run["id"], "completed")
            assert project.read("storage/sent.txt") == "about address\n"
            assert "support-lead" in page.sh("status last").out
            page.sh("token revoke")
            assert browser.get("/waiting").status_code == 401
    assert project.cli("check", "--strict").code == 0
