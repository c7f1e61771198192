import threading

import pytest

from support.browser import serious_faults, sign_in
from support.model import Reply, call

pytestmark = pytest.mark.outside
expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect

FLOW = """
    ---
    inputs:
      topic: {type: string}
      words: {type: integer, default: 300}
      formal: {type: boolean, default: true}
      notes: {type: file}
    ---
    1. [[writer]]
    2! [[editor]]
"""
DRAFT = "# Rain\n<img src=x onerror=alert(1)><script>alert(2)</script>\n\n| a |\n|--:|\n| 1 |"


def test_a_run_is_started_steered_approved_and_seen_to_finish(project, model, sign_in_link, page):
    project.agent("writer", "tools: [read, write]")
    project.flow(FLOW)
    first, second = threading.Event(), threading.Event()
    writing = call("Write", file_path="outputs/a b#.md", content="wet")
    model.on("writer", Reply(calls=writing.calls, hold=first), Reply(DRAFT, hold=second))
    sign_in(page, sign_in_link)
    page.get_by_role("link", name="Start a run").click()
    page.get_by_role("link", name="flows/main.md").click()
    page.get_by_label("topic").fill("rain")
    page.get_by_label("notes").set_input_files(project.write("notes.bin", b"\xff\x00rain"))
    page.get_by_label("formal").select_option(label="no")
    page.get_by_role("button", name="Run").press("Enter")
    expect(page.locator(".node.running")).to_contain_text("writer")
    expect(page.locator("#given dd")).to_contain_text(["rain", "300", "false"])
    assert [file.read_bytes() for file in project.root.glob(".foldrun/runs/*/inputs/*")] == [b"\xff\x00rain"]

    model.wait_for("writer")
    message = page.get_by_label("Message")
    message.fill("Mention Bergen")
    message.press("Control+Enter")
    expect(page.locator("#messages")).to_contain_text("held")
    page.locator("#steps summary").first.press("Enter")
    message.fill("half a thou")
    first.set()
    expect(page.locator("#messages")).to_contain_text("heard")
    expect(page.locator(".turn.call")).to_contain_text("Write")
    second.set()
    expect(page.locator(".gate h4")).to_have_text("Rain")
    expect(message).to_have_value("half a thou")
    expect(message).to_be_focused()
    assert "Mention Bergen" in model.of("writer")[1].conversation

    page.get_by_label("Note").fill("Keep it short")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator("#result")).to_contain_text("RESULT-editor")
    expect(page.locator(".outcome")).to_contain_text("Approved by")
    expect(message).to_have_value("half a thou")
    assert "Keep it short" in model.of("editor")[0].conversation
    with page.expect_download() as download:
        page.get_by_role("link", name="a b#.md").click()
    assert download.value.path().read_text() == "wet"


def test_a_question_is_answered_and_a_fan_out_paged(project, model, sign_in_link, page):
    model.on("lister", "\n".join(f"item {n}" for n in range(1, 121)))
    flow = "1. [[lister]]\n2. [[worker]]\n   each: lines\n3. [[editor]]\n   ask: Which?\n4! [[sender]]\n"
    project.run(flow, code=3)
    sign_in(page, sign_in_link)
    page.get_by_role("link", name="Waiting 1").click()
    page.wait_for_url("**/waiting")
    page.get_by_role("button", name="Answer").click()
    expect(page.get_by_role("alert")).to_contain_text("no text to answer")
    page.get_by_role("textbox", name="Answer").fill("The seventh")
    page.get_by_role("button", name="Answer").click()
    page.get_by_role("heading", name="sender needs").get_by_role("link").click()
    page.wait_for_url("**/console/runs/*")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#status")).to_have_text("stopped")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#status")).to_have_text("waiting")
    page.get_by_role("button", name="Reject").click()
    expect(page.locator("#status")).to_have_text("failed")
    assert "The seventh" in model.of("editor")[0].conversation

    page.locator("#graph").get_by_role("link", name="worker").click()
    page.get_by_role("button", name="Next").click()
    page.get_by_role("link", name="Item 120").click()
    expect(page.locator(".turn.reply")).to_contain_text("RESULT-worker")


def test_the_saved_page_keeps_its_style(project, page):
    project.run("1. [[writer]]\n")
    project.cli("status", "--html", "run.html")
    page.goto((project.root / "run.html").as_uri())
    expect(page.locator(".bar")).to_have_css("display", "flex")
    page.locator("#steps summary").first.click()
    expect(page.locator(".turn.reply")).to_be_visible()
    assert serious_faults(page) == []
