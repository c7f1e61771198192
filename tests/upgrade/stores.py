"""What a release stored: the workspace and model that it ran with, and the way back into a project."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import yaml

from support.model import Reply, call
from support.postgres import ask

FOLDER = Path(__file__).parent / "format1"  # its workspace serves every format
SENDERS = ("send-once", "send-rows", "send-nested", "send-agent", "send-agent-rows", "send.py")
TASK = "Write to the team. Be kind.\n\nSign it."
READING = [
    ("Read", {"file_path": "storage/facts.txt"}),
    ("count", {}),
    ("consult_expert", {"question": "Price?"}),
]


def set_up(project):
    workspace = yaml.safe_load((FOLDER / "workspace.yaml").read_text(encoding="utf-8"))
    for name, agent in workspace["agents"].items():
        project.agent(name, **agent)
    for path, text in workspace["files"].items():
        project.write(path, text)
    (project.root / "state").mkdir()
    model = project.model
    model.on("reader", lambda r: "Ada\nBob\nCy" if r.tool_results else Reply(calls=READING))
    model.on("flaky", Reply("not today", status=400))
    model.on(None, lambda r: "PASS" if "Requirement:" in r.conversation else "THE-SUMMARY")
    for agent in ("poster", "careful"):
        model.on(agent, post)


def post(request):
    if request.tool_results:
        return request.tool_results[0]
    name = re.search("Ada|Bob|Zoe", request.conversation)
    return call("post", text=name[0] if name else "hello")


def sent(project):
    file = project.root / "state/sent"
    return sorted(file.read_text().split()) if file.exists() else []


def placeholders(project):
    """What differs from one machine to the next."""
    return {"@ROOT@": str(project.root), "@MODEL@": project.model.url.removeprefix("http://")}


def folder_for(project, version):
    database = "postgres" if "FOLDRUN_JOURNAL" in project.env else "sqlite"
    return FOLDER.with_name(f"format{version}") / database


def stored(project, name, version=1):
    text = (folder_for(project, version) / name).read_text(encoding="utf-8")
    for placeholder, value in placeholders(project).items():
        text = text.replace(placeholder, value)
    return json.loads(text) if name.endswith(".json") else text


def restore(project, version=1):
    """Puts back the journal of that format. Returns each stored run's id, by the name of its case."""
    set_up(project)
    for path, text in stored(project, "files.json", version).items():
        project.write(path, text.encode())
    if url := project.env.get("FOLDRUN_JOURNAL"):
        ask(url, stored(project, "journal.sql", version))
    else:
        with closing(sqlite3.connect(project.root / ".foldrun/journal.db")) as db:
            db.executescript(stored(project, "journal.sql", version))
    return stored(project, "runs.json", version)
