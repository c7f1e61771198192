"""Sign-in links, signing out and error pages, directly and behind a proxy."""

import re
import shutil
import socket
import subprocess
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from foldrun.journal import tokens
from foldrun.journal.store import Journal
from support.browser import serious_faults, sign_in
from support.served import Served

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
pytest.importorskip("starlette", reason="needs the server extra")

NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path unused; uwsgi_temp_path unused; scgi_temp_path unused;
  server { listen 127.0.0.1:%d ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem; %s }
}
"""


def link_for(project, name, *scopes):
    if scopes:
        project.cli("token", "create", name, *(f"--scope={scope}" for scope in scopes))
    return project.cli("token", "link", name).out.strip()


def test_a_link_works_once_has_its_tokens_scopes_and_ends_with_it(project):
    run = project.run("1! [[writer]]\n", code=3).record["id"]
    assert "foldrun serve" in project.cli("token", "link", "ana").err
    with Served(project) as served, httpx.Client(base_url=served.url, trust_env=False) as browser:
        link, spare = link_for(project, "ana", "read"), link_for(project, "ana")
        assert served.get("/runs", token=link.partition("=")[2]).status_code == 401
        for each in (link, served.link):
            fetched = [browser.head(each), browser.get(each), browser.get(each)]
            assert [(reply.status_code, reply.cookies) for reply in fetched] == [(200, {})] * 3
        assert browser.post(link).status_code == 303
        assert httpx.post(link, trust_env=False).status_code == 401
        assert httpx.get(link, trust_env=False).status_code == 401
        assert "<b>ana</b>" in browser.get("/").text
        assert browser.post(f"/runs/{run}/approve").status_code == 403
        listed = [each["name"] for each in project.cli("token", "list", "--json").record]
        assert listed == ["ana", f"ops-{served.process.pid}"]

        project.cli("token", "revoke", "ana")
        project.cli("token", "create", "ana", "--scope", "read")
        assert [browser.get(address).status_code for address in ("/", spare)] == [401, 401]
        served.new_token("hook", "run")
        assert "lacks the scope read" in project.cli("token", "link", "hook").err
        assert "no token is named" in project.cli("token", "link", "bo").err


def test_a_link_expires_before_the_session_that_it_gives(project, monkeypatch):
    with closing(Journal(project.root)) as journal:
        token = tokens.create(journal, "ana", ["read"], ["weekly"])
        session, late = (
            tokens.redeem(journal, tokens.new_link(journal, "ana")),
            tokens.new_link(journal, "ana"),
        )
        tomorrow = time.time() + tokens.LINK_SECONDS + 1
        monkeypatch.setattr(time, "time", lambda: tomorrow)
        assert not tokens.is_unused_link(journal, late)
        assert tokens.redeem(journal, late) is None
        assert tokens.authenticate(journal, session).flows == ("weekly",)
        for each in (token, session):
            tokens.end_session(journal, each)
        assert [bool(tokens.authenticate(journal, each)) for each in (token, session)] == [True, False]


@pytest.fixture
def proxied(project, tmp_path, playwright):
    """A server behind nginx, set up as the manual says. Gives the public address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
    subprocess.run(certify.split(), cwd=tmp_path, check=True, capture_output=True)
    manual = (Path(__file__).parents[2] / "docs/server.md").read_text()
    location = re.search(r"```nginx\n(.*?)```", manual, re.S)[1]
    (project.root / "flows").mkdir(exist_ok=True)
    with Served(project, "--public-url", address := f"https://localhost:{port}") as served:
        settings = NGINX % (port, location.replace("http://127.0.0.1:8420", served.url))
        (tmp_path / "nginx.conf").write_text(settings)
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        with subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            while nginx.poll() is None and not (tmp_path / "nginx.pid").exists():
                time.sleep(0.02)
            yield address
            nginx.terminate()


@pytest.mark.outside
def test_a_person_signs_in_decides_and_signs_out_behind_a_tls_proxy(project, proxied, new_page):
    run = project.run("1! [[writer]]\n", code=3).record["id"]
    page, link = new_page(ignore_https_errors=True), link_for(project, "ana", "read", "approve")
    assert link.startswith(f"{proxied}/sign-in")
    sign_in(page, link)
    expect(page.locator(".account")).to_contain_text("ana")
    [cookie] = page.context.cookies()
    assert (cookie["secure"], cookie["httpOnly"]) == (True, True)
    page.goto(f"{proxied}/console/runs/{run}")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator("#decisions")).to_contain_text("Approved by ana")
    assert re.search(r"approved by ana at \d{4}-", project.cli("status", run).out)

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading")).to_have_text("You have signed out")
    assert serious_faults(page) == []
    page.context.add_cookies([cookie])
    page.goto(proxied)
    expect(page.get_by_role("heading")).to_have_text("You are signed out")


@pytest.mark.outside
def test_a_browser_gets_a_page_for_every_error(sign_in_link, page):
    base = sign_in_link.partition("/sign-in")[0]
    page.goto(f"{base}/runs")
    expect(page.get_by_role("heading")).to_have_text("You are signed out")
    sign_in(page, sign_in_link)
    headings = {
        "/nowhere": "Not found",
        "/runs/ffffffffffff/outputs/a.txt": "Not found",
        "/console/waiting?from=x": "Wrong address",
        "/sign-out": "This address is not a page",
    }
    for path, heading in headings.items():
        page.goto(base + path)
        expect(page.get_by_role("heading")).to_have_text(heading)
        expect(page.locator(".account")).to_contain_text("Sign out")
    page.goto(f"{base}/console/runs/ffffffffffff")
    expect(page.locator("main p")).to_have_text("no run is named 'ffffffffffff'")
    page.goto(f"{base}/console")
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")
    assert httpx.get(f"{base}/nowhere", trust_env=False).json() == {"error": "Not Found"}
