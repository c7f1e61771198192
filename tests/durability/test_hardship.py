"""A crowded journal, a full disk, and being told to stop."""

import fcntl
import resource
import signal
import sys
import threading
import time
from contextlib import closing

import pytest

from foldrun.journal.store import Journal
from support.model import PATIENCE, Reply

SLEEPER = """
import fcntl, os, subprocess
if os.path.exists("state/lock"):
    raise SystemExit(print("AWAKE"))
lock = open("state/lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
child = subprocess.Popen(["sleep", "60"], pass_fds=[lock.fileno()])
open("state/asleep", "w").close()
child.wait()
"""


def query(project, sql):
    with closing(Journal(project.root)) as journal:
        return list(journal.db.rows(sql))


def eventually(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_free(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_twenty_runs_at_once_share_a_new_journal(project, model):
    project.flow("1. [[lister]]\n2. [[analyst]]\n   each: lines\n")
    all_began = threading.Event()
    model.on("lister", Reply("a\nb\nc", hold=all_began))
    processes = [project.start("run", "main", "--json") for _ in range(20)]
    while len(model.requests) < 20 and all(process.poll() is None for process in processes):
        time.sleep(0.02)
    all_began.set()
    outcomes = [project.finish(process) for process in processes]
    assert [str(outcome) for outcome in outcomes if outcome.code] == []
    assert query(project, "SELECT status, count(*) FROM runs GROUP BY 1") == [("completed", 20)]
    assert query(project, "SELECT status, count(*) FROM steps GROUP BY 1") == [("completed", 80)]
    assert len(model.requests) == 80


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the files of a running process")
@pytest.mark.parametrize("room", [0, 200_000])
def test_a_full_disk_stops_the_run_and_loses_nothing_that_was_saved(project, model, room, sqlite_only):
    project.flow("1. [[lister]]\n2. [[analyst]]\n   each: lines\n   parallel: 2\n3. [[editor]]\n")
    limited = threading.Event()
    model.on("lister", Reply("\n".join(f"item {n}" for n in range(20)), hold=limited))
    model.on("analyst", "finding " * 500)
    process = project.start("run", "main")
    model.wait_for("lister")
    limit = (project.root / ".foldrun/journal.db-wal").stat().st_size + room
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
    limited.set()
    stopped = project.finish(process)
    assert stopped.code, str(stopped)
    assert "disk may be full" in stopped.err, str(stopped)
    assert "bug" not in stopped.err, str(stopped)
    assert query(project, "PRAGMA integrity_check") == [("ok",)]
    assert project.status()["status"] == "interrupted"
    assert not model.of("editor")
    [(saved,)] = query(project, "SELECT count(*) FROM events WHERE kind = 'reply'")
    asked = len(model.requests)
    assert bool(saved) == bool(room)
    assert asked - saved <= 2
    assert project.drive("resume", "last").record["result"] == "RESULT-editor"
    assert len(model.requests) - asked == 22 - saved


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, "stop"])
def test_stopping_ends_streams_and_children_and_leaves_a_resumable_run(project, model, no_forks, how):
    project.script("sleeper", SLEEPER)
    project.flow("1. [[scout]]\n2. [[writer]]\n2. [[tool:sleeper]]\n3. [[editor]]\n")
    never = threading.Event()
    model.on("writer", Reply("half a dr", broken=True, linger=never), "DRAFT")
    process = project.start("run", "main")
    model.wait_for("writer")
    eventually((project.root / "state/asleep").exists)
    assert not is_free(project.root / "state/lock")
    if how == "stop":
        project.drive("stop", "last")
    else:
        process.send_signal(how)
    assert project.finish(process).code == (1 if how == "stop" else 130)
    eventually(lambda: is_free(project.root / "state/lock"))
    record = project.status()
    assert (record["status"], record["resumable"]) == ("stopped" if how == "stop" else "interrupted", True)
    never.set()
    run = project.drive("resume", "last")
    assert model.order == ["scout", "writer", "writer", "editor"]
    assert (run.step("writer")["result"], run.step("tool:sleeper")["result"].strip()) == ("DRAFT", "AWAKE")
