import asyncio
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from foldrun.diagnostics import Span
from foldrun.system.secrets import MASK, Secrets
from foldrun.tools.mcp.oauth import login_headers
from foldrun.workspace.plan import McpTool
from support.model import call

SERVER = Path(__file__).parents[2] / "support/oauth_mcp_server.py"


@pytest.fixture
def url(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        server = subprocess.Popen([sys.executable, SERVER, str(descriptor)], pass_fds=[descriptor])
    project.write("tools/tracker.md", f"---\ndescription: The tracker.\nurl: {url}\n---\n")
    project.agent("worker", "tools: [tracker]")
    project.env["BROWSER"] = "true"
    yield url
    server.kill()
    server.wait()


def log_in(project):
    """Follows the printed link, as a browser would."""
    process = project.start("login", "tracker")
    link = process.stderr.readline().split()[-1]
    httpx.get(link, follow_redirects=True, trust_env=False).raise_for_status()
    outcome = project.finish(process)
    assert (outcome.code, outcome.out.partition(".")[0]) == (0, "Logged in to tracker")
    return Path(outcome.out.strip().rpartition(" in ")[2].removesuffix("."))


def test_one_login_serves_later_runs_until_it_is_revoked(project, model, url):
    def told(*names):
        model.on("worker", *map(call, names), "done")
        project.drive("run", "worker")
        return [m["content"] for m in model.requests[-1].body["messages"] if m["role"] == "tool"]

    model.on("worker", "done")
    assert "foldrun login tracker" in project.cli("run", "worker").err
    folder = log_in(project)
    assert [file.stat().st_mode & 0o077 for file in (folder, *folder.iterdir())] == [0, 0]
    assert told("expire", "whoami", "expire") == [f"you sent Bearer {MASK}"] * 3
    before, _, after = told("whoami", "revoke", "whoami")
    assert before == f"you sent Bearer {MASK}"
    assert "foldrun login tracker" in after
    assert not [
        file for file in project.root.rglob("*") if file.is_file() and b"issued-" in file.read_bytes()
    ]


def test_a_coding_cli_gets_the_token_until_the_login_is_forgotten(project, url, monkeypatch):
    folder = log_in(project)
    monkeypatch.setattr("foldrun.tools.mcp.oauth.logins_folder", lambda: folder)
    tool = McpTool(name="tracker", description="", span=Span("t.md"), folder=project.root, url=url)
    headers = asyncio.run(login_headers(tool, Secrets(project.root)))
    assert httpx.post(url, headers=headers, trust_env=False).status_code != 401
    assert project.cli("login", "tracker", "--forget").out == "Logged out of tracker.\n"
    assert httpx.post(url, headers=headers, trust_env=False).status_code == 401
    assert asyncio.run(login_headers(tool, Secrets(project.root))) == {}


def test_an_agent_that_works_in_the_home_folder_cannot_read_the_tokens(project, model, url):
    project.env["HOME"] = str(project.root)
    (file,) = log_in(project).iterdir()
    project.agent("worker", "tools: [read]")
    model.on("worker", call("Glob", pattern="*.sqlite3", path=str(file.parent)), "done")
    project.drive("run", "worker")
    assert model.requests[-1].body["messages"][-1]["content"].startswith("Error")


@pytest.mark.parametrize(
    ("name", "keys", "said"),
    [
        ("trakcer", "command: cat", "did you mean"),
        ("tracker", "command: cat", "not an MCP server with a url"),
        ("tracker", "url: http://127.0.0.1:1\nheaders: {Authorization: x}", "credentials of its own"),
        ("tracker", "command: cat\nurl: http://127.0.0.1:1", "either command: or url:"),
        ("tracker", "command: cat\nurl: http://127.0.0.1:1", "the tool tracker has errors, so"),
    ],
)
def test_what_cannot_be_logged_in_to(project, name, keys, said):
    project.agent("worker")
    project.write("tools/tracker.md", f"---\ndescription: The tracker.\n{keys}\n---\n")
    outcome = project.cli("login", name)
    assert outcome.code == 2
    assert said in outcome.err
