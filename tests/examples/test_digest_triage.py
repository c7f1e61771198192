"""The digest and triage examples, run for real against the scripted model."""

import json

from support.examples import install
from support.model import call
from support.served import Served


def test_a_digest_posts_the_approved_text_and_each_item_once(project, model):
    install(project, "digest")
    final = '- Refunds take "two" days — $0 fee.\n- Search is faster.'
    model.on("writer", "A rough draft.", final, "- The later item.")
    model.on("critic", "Give the figures.", "APPROVED")

    [gate] = project.drive("run", "digest", code=3).record["waiting"]
    assert "Give the figures." in model.of("writer")[1].conversation
    assert "Refunds now reach" in model.of("critic")[1].conversation
    assert not (project.root / "storage/channel.md").exists()

    project.write("storage/feed.csv", project.read("storage/feed.csv") + "4,Friday is our sale.\n")
    project.drive("approve", "last")
    assert gate["preview"] == final
    assert project.read("storage/channel.md") == f"{final}\n\n"

    project.drive("run", "digest", code=3)
    assert "is our sale" in model.of("writer")[2].conversation
    assert "Refunds" not in model.of("writer")[2].conversation
    project.drive("approve", "last")

    calls = len(model.requests)
    assert project.drive("run", "digest").record["status"] == "completed"
    assert len(model.requests) == calls
    assert project.read("storage/channel.md") == f"{final}\n\n- The later item.\n\n"


def test_a_failed_post_marks_nothing_as_posted(project, model):
    install(project, "digest")
    model.on("critic", "APPROVED")
    (project.root / "storage/channel.md").mkdir()
    project.drive("run", "digest", code=3)
    approving = project.start("approve", "last", "--json")
    record = json.loads(approving.communicate(timeout=40)[0])
    assert record["status"] == "failed" and "channel.md" in record["error"]
    (project.root / "storage/channel.md").rmdir()
    assert len(project.drive("run", "digest").steps("reader")) == 3
    assert project.read("storage/channel.md").strip()


def test_a_webhook_ticket_is_routed_consulted_on_and_delegated(project, model):
    install(project, "triage")
    model.on("classifier", "BUG")
    model.on(
        "engineer",
        call("consult_architect", question="Who owns discount codes?"),
        "Checkout fails on codes.\nincident-writer: Tell Payments.",
    )
    model.on("architect", "Payments owns checkout.")
    model.on("incident-writer", "Customers with codes cannot pay.")
    model.on("writer", "Sorry, we are on it.")
    ticket = project.read("samples/ticket.json")

    with Served(project) as server:
        token = server.new_token("helpdesk", "run", flows=["triage"])
        delivery = {"token": token, "headers": {"X-Ticket-Id": "1"}, "content": ticket}
        run = server.send("POST", "/hooks/triage", **delivery).json()["id"]
        server.until(run, "completed")
        assert server.send("POST", "/hooks/triage", **delivery).json()["outcome"] == "duplicate"

    assert model.order == ["classifier", "engineer", "architect", "engineer", "incident-writer", "writer"]
    assert "SPRING10" in model.of("classifier")[0].conversation
    assert "Payments owns checkout." in model.of("engineer")[1].tool_results[0]
    assert "Tell Payments." in model.of("incident-writer")[0].conversation
    assert "Customers with codes cannot pay." in model.of("writer")[0].conversation
    draft = json.loads(project.read(f"storage/drafts/{run}.json"))
    assert (draft["ticket"].strip(), draft["reply"]) == (ticket.strip(), "Sorry, we are on it.")


def test_a_default_file_is_found_from_outside_the_workspace(project):
    project.write("storage/feed.txt", "FEED")
    project.script("show", "print(open('inputs/feed').read())")
    project.flow("---\ninputs:\n  feed: {type: file, default: storage/feed.txt}\n---\n1. [[tool:show]]\n")
    outcome = project.cli("-C", project.root, "run", "main", cwd=project.home)
    assert outcome.code == 0 and "FEED" in outcome.out, str(outcome)


def test_the_digest_reads_a_feed_as_a_spreadsheet_saves_it(project, model):
    install(project, "digest")
    (project.root / "storage/feed.csv").write_bytes("Feed export\nID;Text\n1;Café\n;\n".encode("cp1252"))
    model.on("critic", "APPROVED")
    project.drive("run", "digest", code=3)
    notes = project.drive("approve", "last").record["notes"]
    assert "Café" in model.of("writer")[0].conversation
    assert any("left out line 1 (Feed export)" in note for note in notes)
