"""Grants as the engine applies them, through the real command."""

import base64

from support.model import Reply, call

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


def test_the_deny_list_applies_last_and_covers_what_needs_no_grant(project, model):
    project.write("memory/fact.md", "A fact.")
    project.agent("open", "tools: [read]")
    project.agent("shut", "tools: [files]\ndisallowed-tools: [Write, Grep, remember, open_document]")
    project.run("1. [[open]]\n2. [[shut]]\n")
    assert [sorted(request.tools) for request in model.requests] == [
        ["Glob", "Grep", "Read", "open_document", "remember"],
        ["Edit", "Glob", "Read"],
    ]


def test_a_server_that_cannot_start_is_an_error_result_and_a_note(project, model):
    project.write(
        "tools/hub.md", "---\ndescription: A hub.\ncommand: sh\nargs: [-c, 'echo NO-LICENCE >&2']\n---\n"
    )
    project.agent("worker", "tools: [hub]")
    model.on("worker", call("list_issues"), "done")
    run = project.run("1. [[worker]]\n")
    assert (
        "NO-LICENCE" in model.requests[1].tool_results[0] and "hub is unavailable" in run.record["notes"][0]
    )


def test_a_read_follows_the_write_before_it_in_one_turn(project, model):
    project.agent("worker", "tools: [files]")
    calls = [
        ("Write", {"file_path": "outputs/a.txt", "content": "FRESH"}),
        ("Read", {"file_path": "outputs/a.txt"}),
    ]
    model.on("worker", Reply(calls=calls), "done")
    project.run("1. [[worker]]\n")
    assert "FRESH" in model.requests[1].tool_results[1]


def test_an_attachment_that_the_provider_cannot_take_is_an_error_result(project, model):
    project.provider(name="deepseek")
    project.write("storage/dot.png", PIXEL)
    project.agent("worker", "tools: [read]")
    model.on("worker", call("Read", file_path="storage/dot.png"), "done")
    project.run("1. [[worker]]\n")
    assert "cannot take" in model.requests[1].tool_results[0]


def test_a_test_run_describes_outward_calls_and_steps(project, model):
    project.script(
        "post", f"open({str(project.home / 'sent')!r}, 'w')", "outward: true\nargs: {text: What to post}"
    )
    project.agent("worker", "tools: [post]")
    model.on("worker", call("post", text="HELLO"), "THE-TEXT")
    run = project.run("1. [[worker]]\n2. [[tool:post]]\n   output: json\n", "--test")
    assert "HELLO" in model.requests[1].tool_results[0] and "THE-TEXT" in run.record["result"]
    assert run.record["test"] and not (project.home / "sent").exists()


def test_in_a_test_run_a_script_finds_the_copy_through_its_own_path(project):
    cursor = project.write("state/cursor", "old")
    project.script(
        "move", "import pathlib\n(pathlib.Path(__file__).parents[2] / 'state/cursor').write_text('new')"
    )
    project.run("1. [[tool:move]]\n", "--test")
    assert cursor.read_text() == "old"
    project.run()
    assert cursor.read_text() == "new"
