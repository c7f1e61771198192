"""A run's page in a real browser."""

import re
import zipfile
from contextlib import closing

import pytest

from foldrun.journal.store import Journal
from support.batches import BatchModel
from support.browser import serious_faults, sign_in
from support.model import Reply, call

pytestmark = pytest.mark.outside
expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect

REFUSED = Reply("no", status=400)
PIPELINE = """
    1. [[scorer]]
       each: rows of storage/rows.csv
       output: json
       tolerate: 1
    2. [[tool:post]]
       each: results
"""


def open_run(page, link, run):
    sign_in(page, link)
    page.goto(f"{link.partition('/sign-in')[0]}/console/runs/{run.record['id']}")


def cells(page, row):
    return page.locator(".items tbody tr").nth(row).locator("th, td")


def scrolls_sideways(page, selector):
    return page.locator(selector).evaluate("(box) => box.scrollWidth > box.clientWidth")


@pytest.fixture
def scored(project, model):
    """A completed pipeline over three rows, of which PEAR has failed once."""
    project.write("storage/rows.csv", "name,size\nAPPLE,10\nPEAR,100\n<b>PLUM</b>,9\n")
    project.script("post", "print('posted')")
    replies = {"APPLE": ['{"score": 2}'], "PEAR": [REFUSED, '{"score": 5}'], "PLUM": ['{"score": 11}']}
    model.on("scorer", lambda asked: replies[re.search("APPLE|PEAR|PLUM", asked.conversation)[0]].pop(0))
    return project.run(PIPELINE)


def test_a_pipeline_is_a_table_that_sorts_and_leads_to_each_step(scored, sign_in_link, page):
    open_run(page, sign_in_link, scored)
    page.locator("#steps summary").first.click()
    expect(cells(page, 0)).to_have_text(["1", "completed", "APPLE", "10", "2", "posted", "", "$0.0045"])
    expect(cells(page, 1).nth(6)).to_contain_text("scorer: ")
    size = page.get_by_role("button", name="size")
    size.press("Enter")
    expect(page.locator(".items tbody th")).to_have_text(["3", "1", "2"])
    expect(size).to_be_focused()
    expect(cells(page, 0).nth(2)).to_have_text("<b>PLUM</b>")
    assert serious_faults(page) == []

    page.get_by_role("link", name="Open its page").click()
    page.get_by_role("link", name="score", exact=True).click()
    expect(page.locator("[aria-sort=ascending]")).to_contain_text("score")
    page.get_by_role("link", name="score", exact=True).click()
    expect(page.locator("[aria-sort=descending]")).to_contain_text("score")
    page.goto(page.url)
    expect(page.locator(".items tbody th")).to_have_text(["3", "1", "2"])
    page.get_by_role("link", name="Item 1").click()
    page.locator("#steps summary").get_by_text("post", exact=True).click()
    expect(page.locator(".turn.input")).to_contain_text('"item":{"name":"APPLE"')
    assert serious_faults(page) == []


def test_failed_items_are_retried_once_and_a_run_is_rerun(project, model, scored, sign_in_link, page):
    open_run(page, sign_in_link, scored)
    page.get_by_role("button", name="Retry 1 failed item").dblclick()
    assert serious_faults(page) == []
    page.get_by_role("button", name="Start").dblclick()
    expect(page.locator("#parent")).to_contain_text(first := scored.record["id"])
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator("#steps .counts")).to_have_text("3 completed")
    expect(page.locator("#savings")).to_contain_text("$0.0090 by reuse")
    expect(page.locator("#retry")).to_have_count(0)
    page.get_by_role("button", name="Rerun").click()
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#parent")).not_to_contain_text(first)
    expect(page.locator("#savings")).to_contain_text("$0.0135 by reuse")
    assert (len(project.drive("runs").record), len(model.of("scorer"))) == (3, 4)
    expect(page.locator("#facts")).not_to_contain_text("server:")
    page.goto(f"{page.url.rpartition('/')[0]}/{first}")
    expect(page.locator("#reruns a")).to_have_count(2)


def test_a_run_is_resumed_with_a_new_budget_and_downloaded(project, model, sign_in_link, page):
    project.agent("writer", "tools: [write]")
    model.on("writer", call("Write", file_path="outputs/a.md", content="wet"), "done")
    open_run(page, sign_in_link, project.run("1. [[writer]]\n", "--budget", "0.001", code=1))
    page.locator("#steps summary").first.click()
    expect(page.locator(".turn.failed")).to_contain_text("has spent its budget")
    expect(page.locator("#main")).not_to_contain_text("foldrun resume")
    assert serious_faults(page) == []
    page.get_by_label("New budget").fill("0.002")
    page.get_by_label("New budget").press("Enter")
    expect(page.locator("#budget-form .feedback")).to_contain_text("more than the $0.0045")
    page.get_by_label("New budget").press("Control+a")  # in Firefox, `fill` does not replace a number
    page.get_by_label("New budget").press_sequentially("0.5")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator("#pauses")).to_contain_text("failed")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download all as ZIP").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert archive.read("a.md") == b"wet"
    with page.expect_download() as download:
        page.get_by_role("link", name="Download report").click()
    assert "HOUSE-RULES" in download.value.path().read_text()


def test_a_stopped_run_is_steered_before_it_resumes(project, model, sign_in_link, page):
    model.on("writer", REFUSED, "fine")
    run = project.run("1? [[writer]]\n2! [[editor]]\n", code=3)
    open_run(page, sign_in_link, run)
    expect(page.locator("#status")).to_have_text("waiting")
    expect(page.locator("#steps .pill").first).to_have_text("failed, went on")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#status")).to_have_text("stopped")
    page.get_by_label("Agent").select_option(label="editor")
    page.get_by_label("Message").fill("Mention Bergen")
    page.get_by_role("button", name="Steer").click()
    expect(page.locator("#messages")).to_contain_text("held")
    page.get_by_role("button", name="Resume").click()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#messages")).to_contain_text("heard")


def test_a_step_shows_the_conversation_it_continues_and_its_judge(project, model, sign_in_link, page):
    model.on(None, "PASS")
    flow = "1. [[reader]]\n2. [[writer]]\n   continue: reader\n   verify: judge: it is kind\n"
    open_run(page, sign_in_link, project.run(flow))
    page.goto(f"{page.url}/steps/writer")
    expect(page.locator(".turn.judge")).to_contain_text("PASS")
    expect(page.locator(".turn.reply pre")).to_have_text(["RESULT-writer"])
    page.get_by_text("Continues the conversation of reader").click()
    expect(page.locator(".turn.reply pre")).to_have_text(["RESULT-reader", "RESULT-writer"])


class TestBatches:
    @pytest.fixture
    def model(self):
        with BatchModel() as server:
            yield server

    def test_a_run_shows_the_batch_it_waits_for_and_what_that_saved(self, project, model, sign_in_link, page):
        project.write("storage/rows.csv", "name\nAPPLE\nPEAR\nPLUM\n")
        model.ends = False
        run = project.run("1. [[scorer]]\n   each: rows of storage/rows.csv\n   batch: true\n", code=3)
        open_run(page, sign_in_link, run)
        expect(page.locator(".batch")).to_contain_text("2 calls")
        model.ends = True
        expect(page.locator("#savings")).to_contain_text("$0.0045 by batches")


def test_a_saved_tables_row_opens_its_steps(project, scored, page):
    project.cli("status", "--html", "run.html")
    page.goto((project.root / "run.html").as_uri())
    page.locator("#steps summary").first.click()
    page.get_by_role("link", name="Item 2").click()
    expect(page.get_by_text("scorer, item 2")).to_be_visible()
    assert serious_faults(page) == []


@pytest.mark.parametrize("width", [1280, 375])
def test_a_long_and_wide_graph_fits_the_screen(project, sign_in_link, page, width):
    project.flow("".join(f"{n}. [[writer]]\n" for n in range(1, 9)), "inner")
    page.set_viewport_size({"width": width, "height": 800})
    open_run(page, sign_in_link, project.run("1. [[writer]]\n" * 8 + "2. [[flow:inner]]\n3. [[writer]]\n"))
    assert not scrolls_sideways(page, "#graph")
    assert not scrolls_sideways(page, "html")
    expect(page.locator("#facts time")).to_be_visible()
    expect(page.locator("#axis text").first).to_have_text("0s")


def test_a_retry_that_succeeded_is_not_red_and_steps_are_named_in_words(project, model, sign_in_link, page):
    model.on("writer", REFUSED, "fine")
    model.on("editor", "no", "APPROVED")
    project.script("post", "print('posted')")
    project.flow("1. [[tool:post]]\n2. [[editor]]\n   loop: 2\n   until: APPROVED\n", "review")
    project.flow("1. [[flow:draft]]\n", "x")
    project.flow("1. [[writer]]\n", "draft")
    open_run(page, sign_in_link, project.run("1. [[flow:x]]\n   retry: 1\n2. [[flow:review]]\n"))
    expect(page.locator("#steps .pill.failed").first).to_have_text("failed, went on")
    expect(page.locator("#steps .cost").first).to_have_text("$0.0045")
    tones = page.locator(".failed").evaluate_all(
        "(marks) => marks.map((mark) => getComputedStyle(mark).getPropertyValue('--tone'))"
    )
    assert set(tones) == {page.evaluate("getComputedStyle(document.body).getPropertyValue('--warn')")}
    expect(page.locator("main")).not_to_contain_text(raw_key := re.compile("flow:|tool:|@2"))

    address = page.url
    page.goto(f"{address}/steps/flow:x")
    expect(page.locator("#detail")).to_contain_text("step 1 (draft)")
    expect(page.locator("#detail")).not_to_contain_text(raw_key)
    page.goto(f"{address}/steps/flow:review/tool:post@2")
    expect(page.locator("h1")).to_have_text("post, round 2")
    expect(page.locator("#facts div", has_text=raw_key)).to_have_text("Step idflow:review/tool:post@2")


def test_a_fan_out_in_a_fan_out_counts_its_own_items(project, model, sign_in_link, page):
    model.on("lister", "APPLE\nPEAR\nPLUM")
    model.on("splitter", "SKIN\nSEED")
    model.on("worker", REFUSED, "fine")
    project.flow("1. [[splitter]]\n2. [[worker]]\n   each: lines\n   tolerate: 1\n", "x")
    flow = "1. [[lister]]\n2. [[flow:x]]\n   each: lines\n   parallel: 1\n"
    open_run(page, sign_in_link, project.run(flow))
    expect(page.locator("#steps .counts")).to_have_text("3 completed")
    flow_box, splitter, worker = "3 completed", "3 completed", "5 completed, 1 failed"
    expect(page.locator("#graph .counts")).to_have_text([flow_box, splitter, worker])
    page.locator("#steps summary").last.click()
    page.get_by_role("link", name="Item 1").click()
    expect(page.locator("#steps .counts")).to_have_text("1 completed, 1 failed")


def test_a_duration_leaves_out_the_day_that_the_run_lay_failed(project, model, sign_in_link, page):
    model.on("writer", REFUSED, "fine")
    project.run("1. [[writer]]\n", code=1)
    with closing(Journal(project.root)) as journal:
        journal.db.change("UPDATE runs SET started_at = started_at - 90000, ended_at = ended_at - 90000")
        journal.db.change("UPDATE events SET at = at - 90000")
    open_run(page, sign_in_link, project.drive("resume", "last"))
    expect(page.locator("#duration dd")).to_have_text(re.compile(r"^[\d.]+s$"))
    expect(page.locator("#pauses dd")).to_have_text("1d01h failed")
