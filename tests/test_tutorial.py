"""Follows docs/tutorial.md as a reader would: saves each file, runs each command and compares its output."""

import re
import shlex
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
FENCE = re.compile(
    r"^(?:`(?P<path>[\w./-]+)`:\n\n)?(?P<ticks>`{3,})(?P<kind>\w*)\n(?P<text>.*?)^(?P=ticks)$", re.M | re.S
)
LONG, SHORT = "Good news! Delivery is now free over 50 dollars.", "Delivery is free over 50 dollars."


def reply(request):
    if "You write announcements" in request.system:
        return SHORT if "one sentence" in request.system else LONG
    return "It saves money." if "customers gain" in request.system else "Is there a minimum?"


def enter(project, folder):
    """`cd`, after which the workspace's provider is the scripted model."""
    project.root /= folder
    project.provider(body=project.read("AGENTS.md").split("---\n")[-1])


def execute(project, line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "cd":
        enter(project, *arguments)
        return ""
    if program == "cat":
        return project.read(*arguments)
    assert program == "foldrun", line
    stated = re.search(r"# exits with (\d+)", line)
    outcome = project.cli(*arguments)
    assert outcome.code == (int(stated[1]) if stated else 0), f"{line}\n{outcome}"
    return outcome.err + outcome.out


def shows(printed, quoted):
    """`...` at the end of a line stands for whatever the page leaves out."""
    return re.search(".*".join(re.escape(part.rstrip("\n")) for part in quoted.split("...\n")), printed, re.S)


def test_the_tutorial_works_as_written(project, model):
    model.on(None, reply)
    transcript, printed = [], ""
    for fence in FENCE.finditer(PAGE.read_text(encoding="utf-8")):
        if fence["path"]:
            project.write(fence["path"], fence["text"])
        elif fence["kind"] == "sh":
            printed = ""
            for line in fence["text"].splitlines():
                before = len(model.requests)
                output = execute(project, line)
                printed += output
                transcript.append((line.split()[1], output, len(model.requests) - before))
        else:
            assert shows(printed, fence["text"]), f"the page quotes\n{fence['text']}\nbut got\n{printed}"

    assert [(command, calls) for command, _, calls in transcript if calls] == [("run", 3), ("rerun", 1)]
    assert [output for word, output, _ in transcript if word == "outputs/announcement.md"] == [LONG, SHORT]
    outputs = {command: output for command, output, _ in transcript}
    assert LONG in outputs["run"] and SHORT in outputs["rerun"]

    project.write("flows/announce.md", project.read("flows/announce.md").replace("3!", "3."))
    assert project.cli("eval", "announce").code != 0
