"""A terminal waits for batches without being asked to."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from support.batches import BatchModel


@pytest.fixture
def model():
    with BatchModel() as server:
        yield server


def test_a_terminal_shows_a_bar_and_ctrl_c_leaves_the_run_parked(project, model):
    project.write("storage/leads.csv", "name\na\nb\nc\n")
    project.flow("1. [[scorer]]\n   each: rows of storage/leads.csv\n   batch: true\n")
    model.ends = False
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command, env = (
        [sys.executable, "-m", "foldrun", "run", "main"],
        project.env | {"TERM": "xterm", "COLUMNS": "120"},
    )
    with subprocess.Popen(command, cwd=project.root, env=env, **streams) as process:
        try:
            shown = b""
            while b"0/2" not in shown:
                assert select.select([ours], [], [], 30)[0], shown
                shown += os.read(ours, 65536)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 3
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert "──".encode() in shown and not any(batch.cancelled for batch in model.batches.values())
    assert project.status()["status"] == "parked"
