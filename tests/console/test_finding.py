"""The list of runs and a flow's page, in a browser."""

import re
import time
from contextlib import closing
from datetime import datetime

import pytest

from foldrun.journal import triggers
from foldrun.journal.store import Journal
from support.browser import serious_faults, sign_in
from support.history import add_run

pytestmark = pytest.mark.outside
expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
PHONE = {"width": 360, "height": 740}


@pytest.fixture
def journal(project):
    with closing(Journal(project.root)) as journal:
        yield journal


def open_flow(page, sign_in_link):
    sign_in(page, sign_in_link)
    page.goto(f"{page.url}console/flows/main")


def test_runs_are_filtered_and_paged_without_losing_the_keyboards_place(journal, sign_in_link, page):
    for number in range(1, 121):
        add_run(
            journal, cost=0.25, status="failed" if number % 40 == 0 else "completed", task=f"week {number}"
        )
    noon = datetime(2030, 1, 2, 12).timestamp()
    add_run(journal, "digest", at=noon, by="bob", status="stopped", unpriced=1, task="<img src=x> Tromsø")
    sign_in(page, sign_in_link)
    totals, ids = page.locator("#totals"), page.locator(".runs .which code")
    expect(totals).to_contain_text("121 runs, costing at least $30.00")

    page.get_by_role("link", name="Older").focus()
    for first in ("000071", "000021"):
        page.keyboard.press("Enter")
        expect(ids.first).to_have_text(first)
    expect(page.get_by_role("link", name="Older")).to_be_focused()
    expect(page.get_by_role("link", name="Older")).to_be_disabled()
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("link", name="Newer")).to_be_focused()
    page.keyboard.press("Enter")
    expect(ids.first).to_have_text("000071")

    page.get_by_role("link", name="3 failed").press("Enter")
    expect(ids).to_have_text(["000120", "000080", "000040"])
    expect(totals).to_have_text("3 runs, costing $0.7500")
    expect(page.get_by_role("link", name="3 failed")).to_be_focused()
    page.get_by_label("Search").press_sequentially("week 8")
    expect(ids).to_have_text(["000080"])
    expect(page.get_by_label("Search")).to_be_focused()
    page.reload()
    expect(ids).to_have_text(["000080"])
    page.evaluate("history.back()")
    expect(page.get_by_label("Search")).to_have_value("")
    expect(ids.first).to_have_text("000071")
    page.get_by_role("link", name="3 failed").click()

    for narrow in (
        lambda: page.get_by_label("Started by").select_option("bob"),
        lambda: page.locator("[name=flow]").select_option("digest"),
        lambda: page.get_by_label("From").fill("2030-01-02"),
    ):
        page.get_by_role("link", name="Clear the filters").click()
        expect(ids).to_have_count(50)
        narrow()
        expect(page.locator(".runs .which")).to_have_text([re.compile("digest.*<img src=x> Tromsø", re.S)])


def test_a_flows_page_has_its_cost_its_runs_and_how_each_fire_ended(project, journal, sign_in_link, page):
    project.flow('---\nschedule: "30 7 1 1 *"\ntimezone: Europe/Oslo\n---\n1. [[writer]]\n')
    add_run(journal, "other", at=time.time(), cost=100)
    add_run(journal, at=time.time() - 40 * 86400, cost=8)
    failed = add_run(journal, at=time.time(), cost=2, status="failed", by="schedule")
    fire = triggers.NewFire("main", "schedule", time.time())
    triggers.add_fire(journal, fire, "started", None, "0123456789ab")
    for _ in range(7):
        triggers.add_fire(journal, fire, "skipped", "overlap")
    triggers.add_fire(journal, fire, "missed", "no server")
    triggers.add_fire(journal, fire, "refused", "no key")
    triggers.add_fire(journal, fire, "started", None, failed)
    open_flow(page, sign_in_link)
    next_fire = page.locator("#triggers time").get_attribute("datetime")
    assert next_fire.endswith("-01-01T06:30:00Z")
    assert datetime.fromisoformat(next_fire).timestamp() > time.time()
    outcomes = [re.compile(r"Started\s+000003\s+failed"), "Refused: no key", "Missed: no server"]
    expect(page.locator("#fires li")).to_contain_text(outcomes)
    page.locator("#fires").get_by_role("link", name="Older").click()
    expect(page.locator("#fires li")).to_have_text([re.compile("since been pruned")])
    expect(page.locator(".runs .which")).to_have_text(["000003", "000002"])
    expect(page.locator("#cost")).to_contain_text("1 run, costing $2.00")
    page.get_by_label("Task").fill("Keep this")
    page.get_by_role("link", name="26 weeks").click()
    expect(page.locator("#cost")).to_contain_text("by week")
    page.evaluate("history.back()")
    expect(page.locator("#cost")).to_contain_text("by day")
    expect(page.get_by_label("Task")).to_have_value("Keep this")
    page.get_by_role("link", name="26 weeks").click()
    expect(page.locator("#cost")).to_contain_text("2 runs, costing $10.00")
    page.get_by_role("link", name="1 run, $8.00").click()
    expect(page.locator("#totals")).to_have_text("1 run, costing $8.00")


def test_a_flows_page_says_what_stops_its_trigger_as_the_files_change(project, sign_in_link, page):
    project.flow("1. [[writer]]\n", "report")
    project.flow("1. [[writer]]\n")
    open_flow(page, sign_in_link)
    obstacle, findings = page.locator(".obstacle"), page.locator("#findings")
    expect(findings).to_contain_text("No errors or warnings")
    for front, words in [
        ("after: [[reprot]]", "no flow is named"),
        ("schedule: '@yearly'\ninputs: {topic: string}", "gives no inputs"),
        ("schedule: '0 9 31 2 *'", "not a cron line"),
        ("trigger: webhook\nsignature: github\nsigning-secret: ${HOOK_SECRET}", "HOOK_SECRET is not set"),
    ]:
        project.flow(f"---\n{front}\n---\n1. [[writer]]\n")
        expect(obstacle).to_contain_text(words)
        expect(findings).not_to_contain_text("No errors or warnings")
    project.write(".env", "HOOK_SECRET=a-long-enough-secret\n")
    expect(findings).to_contain_text("No errors or warnings")
    expect(obstacle).to_have_count(0)
    project.agent("writer", "secrets: [SHOP_TOKEN]")
    expect(findings).to_contain_text("SHOP_TOKEN is not set")
    project.provider(token="${ABSENT_KEY}")
    expect(obstacle).to_contain_text("ABSENT_KEY")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_pages_are_accessible_and_fit_a_phone(project, journal, sign_in_link, page, scheme):
    project.run("---\nschedule: '@yearly'\n---\n1! [[writer]]\n", code=3)
    for _ in range(51):
        add_run(journal, at=time.time(), cost=1234.5, by="someone.with.a.long.name", task="word" * 90)
    triggers.add_fire(journal, triggers.NewFire("main", "schedule", time.time()), "missed", "no server")
    sign_in(page, sign_in_link)
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size(PHONE)
    for address in (page.url, f"{page.url}console/flows/main", f"{page.url}?status=parked"):
        page.goto(address)
        assert serious_faults(page) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        expect(page.locator(".runs time").first).to_be_visible()
    expect(page.locator(".runs .state")).to_have_text(re.compile(r"waiting\s*for approval"))
    expect(page.locator("main")).not_to_contain_text("parked")
