"""Deciding gates in a real browser."""

import getpass

import pytest

from support.browser import serious_faults, sign_in
from support.model import call

pytestmark = pytest.mark.outside
expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect

GATED = "1. [[writer]]\n2! [[editor]]\n"
PER_ITEM = "1. [[lister]]\n2. [[writer]]\n   each: lines\n3! [[editor]]\n   each: results\n"
PAUSES = """
    from foldrun import program

    @program
    async def main(ctx):
        await ctx.pause("Check the *stock*")
        return "ok"
"""


@pytest.fixture
def waiting(page, sign_in_link):
    """Signs in, and gives a function that opens the Waiting page."""
    sign_in(page, sign_in_link)
    return lambda: page.goto(sign_in_link.partition("/sign-in")[0] + "/console/waiting")


def open_run(page, link):
    link.click()
    page.wait_for_url("**/console/runs/*")  # until its scripts have loaded


def centre(button):
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_what_will_be_run_or_sent_is_shown_exactly(project, model, page, waiting):
    command = 'rm -rf outputs/*/drafts/* && echo `date` "a\\b"\n  # <b>_x_</b>'
    draft = "\n# *Sale*  [here](https://example.com/else) <!-- hidden -->"
    project.agent("cleaner", "tools:\n  - bash: ask\nsandbox: false")
    model.on("cleaner", call("Bash", command=command + "\u202e\r\n"), "done")
    model.on("writer", "Dear all" + draft)
    project.run("1. [[cleaner]]\n", code=3)
    project.run(GATED, code=3)
    waiting()
    assert page.locator(".gate pre:visible").all_text_contents() == [
        command + "U+202EU+000D\n",
        "Dear all" + draft,
    ]
    expect(page.locator(".prose")).to_be_hidden()
    expect(page.get_by_role("button", name="Reject").first).to_have_text("Reject and tell the agent")
    assert serious_faults(page) == []


def test_the_shortcut_answers_but_gives_no_verdict(project, page, waiting):
    gated = project.run(GATED, code=3).record["id"]
    project.run("1. [[editor]]\n   ask: Which?\n", code=3)
    waiting()
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.url.split("/")[-1]))
    page.get_by_label("Note").fill("Too long")
    page.get_by_label("Note").press("Control+Enter")
    for button in page.get_by_role("button", name="Reject").all():
        button.press("Control+Enter")
    page.get_by_role("textbox", name="Answer").fill("The first")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".outcome").last).to_contain_text("Answered by")
    assert sent == ["answer"]
    assert project.status(gated)["decisions"] == []


def test_a_card_that_someone_else_decides_stays_and_says_so(project, page, waiting):
    first = project.run("1. [[writer]]\n2! [[editor]]\n3! [[sender]]\n", code=3).record["id"]
    second = project.run(code=3).record["id"]
    waiting()
    cards = page.locator(".gate")
    page.get_by_label("Note").first.fill("half a thou")
    spot, below = centre(page.get_by_role("button", name="Approve").first), cards.nth(1).bounding_box()["y"]
    page.mouse.move(*spot)
    project.drive("approve", first, code=3)
    expect(cards.first.locator(".outcome")).to_contain_text(f"Approved by {getpass.getuser()}, ")
    expect(cards.first.locator(".outcome time")).to_be_visible()
    expect(cards.nth(2)).to_contain_text("sender needs approval")
    assert cards.nth(1).bounding_box()["y"] == below
    page.mouse.click(*spot)
    expect(page.get_by_label("Note").first).to_have_value("half a thou")
    assert serious_faults(page) == []

    project.drive("stop", second)
    expect(cards.nth(1).locator(".outcome")).to_contain_text("No longer waiting")
    assert [len(project.status(run)["decisions"]) for run in (first, second)] == [1, 0]


def test_a_button_that_arrives_under_the_pointer_takes_a_second_click(project, page, waiting):
    project.drive("stop", run := project.run(GATED, code=3).record["id"])
    project.drive("resume", run, code=3)
    waiting()
    spot = centre(page.get_by_role("button", name="Approve"))
    project.drive("stop", run)
    waiting()
    page.mouse.move(*spot)
    project.drive("resume", run, code=3)
    expect(page.locator(".gate")).to_be_visible()
    page.mouse.down(), page.mouse.up()
    expect(page.get_by_role("alert")).to_contain_text("nothing was decided")
    assert project.status(run)["decisions"] == []
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".outcome")).to_contain_text("Approved")


def test_a_tap_on_a_button_that_has_just_moved_decides_nothing(project, page, waiting):
    waiting()
    page.evaluate("performance.now = () => 0")  # so that the move stays recent, however slow the machine
    run = project.run(GATED, code=3).record["id"]
    approve = page.get_by_role("button", name="Approve")
    approve.dispatch_event("pointerdown", {"pointerType": "touch"})
    approve.dispatch_event("click", {"detail": 1})
    expect(page.get_by_role("alert")).to_contain_text("nothing was decided")
    assert project.status(run)["decisions"] == []
    page.evaluate("performance.now = () => 1000")
    approve.dispatch_event("click", {"detail": 1})
    expect(page.locator(".outcome")).to_contain_text("Approved")


def test_reject_says_what_follows_and_the_next_round_shows_what_changed(project, model, page, waiting):
    model.on("writer", "Prices fall by ten percent", "Prices fall by five percent")
    project.run(GATED + "   loop: 1\n", code=3)
    waiting()
    open_run(page, page.get_by_role("link", name="main"))
    page.get_by_label("Note").fill("Not *ten*")
    page.get_by_role("button", name="Reject and send back").press("Enter")
    expect(page.locator(".outcome").first).to_be_focused()
    earlier = page.locator(".last-round")
    expect(earlier).to_contain_text(f"Rejected by {getpass.getuser()}")
    expect(earlier).to_contain_text("Not *ten*")
    expect(earlier.locator("del, ins")).to_have_text(["ten", "five"])
    expect(page.locator(".outcome").first).to_be_focused()
    assert serious_faults(page) == []
    page.get_by_role("button", name="Reject and end the run").click()
    expect(page.locator("#status")).to_have_text("failed")
    expect(page.locator("#decisions time")).to_have_count(2)


def test_a_server_without_the_key_says_why_the_run_cannot_go_on(project, page, request):
    run = project.run(GATED, code=3).record["id"]
    key = project.env.pop("TEST_KEY")
    request.getfixturevalue("waiting")()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".stalled")).to_contain_text("TEST_KEY")
    expect(page.locator(".gate").get_by_role("alert")).to_contain_text("TEST_KEY")
    assert "TEST_KEY" in project.status(run)["error"]
    assert serious_faults(page) == []
    open_run(page, page.locator(".stalled").get_by_role("link"))
    expect(page.locator(".stalled")).to_contain_text("TEST_KEY")
    page.route("**/resume", lambda route: (project.write(".env", f"TEST_KEY={key}\n"), route.continue_()))
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator(".stalled")).to_have_count(0)


def test_a_paused_program_is_shown_and_continued(project, page, waiting):
    project.write("main.py", PAUSES)
    project.drive("run", "main.py", code=3)
    assert project.cli("status", "--html", "run.html").code == 0
    assert "Check the *stock*" in project.read("run.html")
    waiting()
    open_run(page, page.locator(".gate").get_by_role("link"))
    expect(page.locator(".gate")).to_contain_text("The program is paused")
    page.get_by_role("button", name="Continue").click()
    expect(page.locator("#status")).to_have_text("completed")


def test_a_selection_decides_the_items_that_were_shown_and_no_later_ones(project, model, page, waiting):
    model.on("lister", "ant\nbee\ncat\ndog")
    gates = project.run(PER_ITEM + "4! [[sender]]\n   each: results\n", code=3).record["waiting"]
    waiting()
    table = page.locator(".selection").first
    assert serious_faults(page) == []
    table.get_by_label("Select item 2").check()
    table.get_by_role("button", name="Reject and skip").click()
    expect(table.locator(".outcome").nth(1)).to_contain_text("Rejected by")
    table.get_by_label("Select all shown").check()
    expect(table.locator(".chosen")).to_have_text("3 selected")
    project.cli("approve", "last", "--gate", gates[0]["id"])
    expect(table.locator(".chosen")).to_have_text("2 selected")
    later = page.locator(".selection").nth(1)
    later.get_by_label("Select all shown").check()
    table.get_by_role("button", name="Approve").click()
    expect(later.locator("tbody tr")).to_have_count(3)
    expect(later.locator(".chosen")).to_have_text("1 selected")
    later.get_by_role("button", name="Approve").click()
    expect(later.locator(".outcome").first).to_contain_text("Approved by")
    left = [gate["step"].partition("#")[2] for gate in project.status()["waiting"]]
    assert left == ["3/sender", "4/sender"]


def test_the_focus_stays_near_a_button_that_goes(project, page, waiting):
    project.run(GATED, code=3)
    waiting()
    open_run(page, page.get_by_role("link", name="main"))
    page.get_by_role("button", name="Stop").press("Enter")
    expect(page.locator("#status")).to_have_text("stopped")
    expect(page.locator("#title :focus, #title:focus")).to_have_count(1)
    expect(page.locator("button:focus")).to_have_count(0)


def test_no_part_of_an_approval_is_out_of_sight_without_a_sign(project, model, page, waiting):
    project.agent("cleaner", "tools:\n  - bash: ask\nsandbox: false")
    model.on("cleaner", call("Bash", command="ls" + "\n" * 80 + "rm -r storage"))
    model.on("lister", "APPLE\nPEAR")
    model.on("writer", lambda asked: "line\n" * (20 if "APPLE" in asked.conversation else 60))
    project.run("1. [[cleaner]]\n", code=3)
    project.run(PER_ITEM, code=3)
    waiting()
    command, approve = page.locator(".arguments pre").bounding_box(), page.locator(".primary").first
    assert 0 < command["y"] + command["height"] - centre(approve)[1] < 100
    is_cut = "(boxes) => boxes.map((box) => box.scrollHeight > box.clientHeight)"
    assert page.locator(".to-approve pre").evaluate_all(is_cut) == [False, True]
    expect(page.locator(".to-approve").last).to_contain_text("Scroll the box to read all of it")


def test_an_update_puts_new_parts_in_their_order(page, waiting):
    morphed = page.evaluate(
        """async () => {
          const { morphChildren } = await import("/console/static/morph.js");
          const [old, fresh] = ["<i>a</i> <i>c</i> <b>d</b>", "<b>0</b><i>a</i><i>b</i> <i>c</i>"].map(
            (innerHTML) => Object.assign(document.createElement("p"), { innerHTML }));
          morphChildren(old, fresh);
          return old.textContent;
        }"""
    )
    assert morphed == "0ab c"
