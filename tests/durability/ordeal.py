"""A flow with one of everything, driven to its end through kills as its owner would drive it."""

import json
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path

from support.model import Model, Reply
from support.postgres import ask
from support.project import Outcome, Project

FLOW = """
1. [[lister]]
2. [[analyst]]
   each: lines
   parallel: {width}
3. [[writer]]
4. [[critic]]
   loop: 2
   until: APPROVED
5. [[flow:release]]
6. [[tool:post]]
"""
AGENTS = ("lister", "analyst", "writer", "critic", "expert", "sender")
OUTWARD = {"sender": "mail", "tool:post": "post"}
KILLED = -signal.SIGKILL
NEVER = 0  # as a moment: they are counted, but none kills
EVERY_COMMIT = bool(os.environ.get("FOLDRUN_TEST_EVERY_COMMIT"))


def chosen(moments, seed):
    """The moments to kill at: all of them in CI, and otherwise five, to keep the suite quick."""
    return moments if EVERY_COMMIT else random.Random(seed).sample(moments, 5)


def fingerprint(request):
    return f"<{sha256(request.text.encode()).hexdigest()[:12]}>"


def reply_to(request):
    """Each reply names its request, so the result depends on every prompt and the journal shows which."""
    stamp = fingerprint(request)
    match request.agent:
        case "lister":
            return f"north {stamp}\nsouth {stamp}"
        case "writer":
            return f"{'second' if 'TOO-LONG' in request.text else 'first'}-draft {stamp}"
        case "critic":
            return f"{'APPROVED' if 'second-draft' in request.text else 'TOO-LONG'}\n{stamp}"
        case "sender" if not request.tool_results:
            return Reply(stamp, calls=[("consult_expert", {"question": stamp}), ("mail", {})])
    return f"{request.agent} {stamp}"


@contextmanager
def ordeal_in(folder, width, journal_url=None):
    with Model() as model, Project(folder, model) as project:
        if journal_url:
            project.env["FOLDRUN_JOURNAL"] = journal_url
        for name in OUTWARD.values():
            project.write(f"tools/{name}/run.sh", f"echo {name} >> state/sent\nprintf 'SENT by {name}'\n")
            project.write(
                f"tools/{name}/tool.md", "---\ndescription: Sends.\nrun: run.sh\noutward: true\n---\n"
            )
        project.agent("expert")
        project.agent("sender", "tools: [mail]\nagents: [expert]")
        project.flow("1! [[sender]]\n", "release")
        project.flow(FLOW.format(width=width))
        for agent in AGENTS:
            model.on(agent, reply_to)
        with subprocess.Popen(
            [sys.executable, Path(__file__).with_name("launcher.py")],
            cwd=project.root,
            env=project.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as launcher:
            yield Ordeal(project, launcher)


class Ordeal:
    def __init__(self, project, launcher):
        self._project, self._launcher = project, launcher
        self._tally = project.home / "moments"
        self._url = project.env.get("FOLDRUN_JOURNAL")
        self.seen = Counter()

    def drive(self, moment=None, delays=()):
        """A new run's final record. The kill comes at that moment, or to each command after its delay."""
        self._start_afresh()
        requests, delays = self._project.model.requests, iter(delays)
        paid_for, command = set(), ["run", "main"]
        while True:
            asked_before = len(requests)
            outcome = self._command(command, moment, next(delays, None))
            repeated = [r.agent for r in requests[asked_before:] if fingerprint(r) in paid_for]
            assert not repeated, f"{command} paid again for {repeated} (moment {moment})"
            replies = self._query("SELECT data FROM events WHERE kind = 'reply'")
            paid_for = {stamp for (reply,) in replies for stamp in re.findall("<[0-9a-f]{12}>", reply)}
            if outcome.code == KILLED:
                self.seen["kills"] += 1
                assert self._url or self._query("PRAGMA integrity_check") in ([], [("ok",)])
                command = ["resume", "last"] if self._query("SELECT 1 FROM runs") else ["run", "main"]
            elif outcome.record["status"] == "parked":
                command = self._decision(*outcome.record["waiting"])
            else:
                assert (outcome.code, self._sent()) == (0, ["mail", "post"]), f"moment {moment}: {outcome}"
                assert paid_for == set(map(fingerprint, requests))
                self.seen["runs"] += 1
                return without_times(outcome.record)

    @property
    def moments(self):
        """How many the latest run passed."""
        return self._tally.stat().st_size

    def _start_afresh(self):
        for folder in (".foldrun", "state"):
            shutil.rmtree(self._project.root / folder, ignore_errors=True)
        if self._url:
            ask(self._url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        self._project.write("state/sent", "")
        self._tally.write_bytes(b"")
        self._project.model.requests.clear()

    def _command(self, args, moment, seconds):
        order = {"args": [*args, "--json"], "moment": moment, "seconds": seconds, "tally": str(self._tally)}
        print(json.dumps(order), file=self._launcher.stdin, flush=True)
        return Outcome(*json.loads(self._launcher.stdout.readline()))

    def _decision(self, gate):
        if gate["kind"] != "outward":
            return ["approve", "last"]
        acted = (tool := OUTWARD[gate["agent"]]) in self._sent()
        self.seen[f"{tool} {'had' if acted else 'had not'} acted"] += 1
        return ["answer", "last", f"SENT by {tool}"] if acted else ["approve", "last"]

    def _sent(self):
        return self._project.read("state/sent").split()

    def _query(self, sql):
        """Reads a copy, so that recovering from the kill is left to foldrun."""
        if self._url:
            return ask(self._url, sql) if ask(self._url, "SELECT to_regclass('runs')")[0][0] else []
        copy = self._project.home / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()
        for file in self._project.root.glob(".foldrun/journal.db*"):
            shutil.copy(file, copy)
        with closing(sqlite3.connect(copy / "journal.db")) as db:
            db.execute("PRAGMA synchronous = OFF")
            return db.execute(sql).fetchall() if db.execute("PRAGMA user_version").fetchone()[0] else []


def without_times(record):
    steps = [step | {"started_at": None, "ended_at": None} for step in record["steps"]]
    return {
        "steps": steps,
        "result": record["result"],
        "tokens": record["tokens"],
        "cost": round(record["cost_usd"], 9),
    }
