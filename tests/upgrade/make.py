"""Makes the stores again with the release that wrote them.

In tests/, with PostgreSQL installed: python -m upgrade.make PATH/TO/bin/foldrun FORMAT
"""

import json
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from upgrade.stores import FOLDER, READING, SENDERS, TASK, folder_for, placeholders, sent, set_up

from support.model import Model, Reply
from support.postgres import Postgres, programs
from support.project import Project


class Released(Project):
    def start(self, *args, cwd=None, stdin=subprocess.DEVNULL, fork=False):
        env = self.env | {"PYTHONPATH": "", "USER": "someone"}
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.argv[1], *args], cwd=self.root, env=env, encoding="utf-8", **pipes)

    def begin(self, *args, code=0):
        return self.drive("run", *args, code=code).record["id"]

    def killed_while_sending(self, flow):
        before, hang = sent(self), self.write("state/hang", "")
        with self.start("run", flow) as process:
            while sent(self) == before:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            process.kill()
        hang.unlink()
        return self.status()["id"]


def pruned_runs(project):
    """Comes first, since pruning takes every older run."""
    originals = {sender: project.begin(sender) for sender in SENDERS}
    between = time.time() + 2
    time.sleep(4)
    runs = {f"{name}, pruned": project.drive("rerun", run).record["id"] for name, run in originals.items()}
    pruned = project.drive("runs", "--prune", f"{round(time.time() - between)}s").record
    assert sorted(pruned["removed"]) == sorted(originals.values())
    return runs


def unfinished_runs(project):
    runs = {name: project.begin(name, code=3) for name in ("gate", "gated-rows", "asking", "parked.py")}
    runs["missing-csv"] = project.begin("missing-csv", code=1)
    for flow in ("send-once", "send-agent"):
        runs[f"{flow}, killed"] = project.killed_while_sending(flow)
        runs[f"{flow}, in doubt"] = project.killed_while_sending(flow)
        project.drive("resume", "last", code=3)
    project.model.on("reader", Reply(calls=READING), Reply("down", status=401))
    return runs | {"conversation": project.begin("conversation", code=1)}


def finished_run(project):
    project.model.on("editor", "Too long.", "APPROVED")
    run = project.begin("finished", code=3)
    assert project.cli("steer", run, "checker", "Look at the price first.").code == 0
    project.drive("approve", run, "--note", "Go ahead.")
    save(project, "status.json", project.status(run))
    save(project, "logs.json", project.drive("logs", run).record)
    return run


def make_stores(project):
    runs = pruned_runs(project) | {sender: project.begin(sender) for sender in SENDERS}
    runs |= {"finished": finished_run(project)} | unfinished_runs(project)
    save(project, "runs.json", runs)
    patterns = ("outputs/*", ".foldrun/*.json", ".foldrun/runs/*/outputs/*", ".foldrun/runs/*/kept/*")
    files = sorted(file for pattern in patterns for file in project.root.glob(pattern))
    save(project, "files.json", {str(file.relative_to(project.root)): file.read_text() for file in files})
    save(project, "journal.sql", dump(project))


def make_recording(project):
    project.model.on("editor", "Too long.", "APPROVED")
    project.model.on("pricer", "It is cheap.", "It costs 34.")
    project.model.on("extractor", '{"sum": 34}', '{"total": 34}')
    project.begin("recorded", "--task", TASK, "--input", "topic=tea", "--record", "recording.json", code=3)
    steps = project.drive("approve", "last", "--note", "Quote in dollars.").record["steps"]
    save(project, "../recording.json", project.read("recording.json"))
    save(project, "../recorded.json", {step["key"]: step["result"] for step in steps})


def dump(project):
    if url := project.env.get("FOLDRUN_JOURNAL"):
        argv = [programs() / "pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
        # Comments, psql's own commands and session settings differ between versions of PostgreSQL.
        return re.sub(
            r"(?m)^(--( .*)?|\\\w+ .*|SET \w+ = .*;|)\n", "", subprocess.check_output(argv, text=True)
        )
    with closing(sqlite3.connect(project.root / ".foldrun/journal.db")) as db:
        names = ("journal_mode", "user_version")
        pragmas = [f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        return "\n".join([*db.iterdump(), *pragmas, ""])


def save(project, name, value):
    text = value if isinstance(value, str) else json.dumps(value, indent=1, ensure_ascii=False) + "\n"
    for placeholder, local in placeholders(project).items():
        text = text.replace(local, placeholder)
    for path in (tempfile.gettempdir(), Path(sys.argv[1]).parents[1], FOLDER):
        assert str(path) not in text, f"{name} holds the path {path}"
    (folder := folder_for(project, sys.argv[2])).mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")


def in_new_workspace(make, **env):
    with tempfile.TemporaryDirectory() as folder, Model() as model:
        project = Released(Path(folder).resolve(), model)
        project.env |= env
        set_up(project)
        make(project)


if __name__ == "__main__":
    if sys.argv[2] == "1":  # recordings are still written in format 2
        in_new_workspace(make_recording)
    in_new_workspace(make_stores)
    with tempfile.TemporaryDirectory() as logs, Postgres(logs) as server:
        in_new_workspace(make_stores, FOLDRUN_JOURNAL=server.new_database())
