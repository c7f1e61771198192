"""Gates are asked about on a real terminal, where each reply is typed once its prompt has appeared."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from support.model import Reply

PROMPT = re.compile(r"(\]|\)|Its result): $")


class Terminal:
    def __init__(self, project, args):
        self._fd, theirs = pty.openpty()
        command = [sys.executable, "-m", "foldrun", *args, "-q"]
        self.process = subprocess.Popen(
            command, cwd=project.root, env=project.env, stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)

    def read(self):
        """What is shown up to the next prompt, or the end."""
        shown = b""
        with suppress(OSError):  # how Linux says that the other side has closed
            while not PROMPT.search(shown.decode(errors="replace")):
                assert select.select([self._fd], [], [], 30)[0], shown
                if not (chunk := os.read(self._fd, 65536)):
                    break
                shown += chunk
        return shown.decode()

    def reply(self, line):
        os.write(self._fd, f"{line}\n".encode())
        return self.read()

    def code(self):
        return self.process.wait(30)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)


@pytest.fixture
def terminal(project):
    opened = []
    yield lambda *args: opened.append(Terminal(project, args)) or opened[-1]
    for each in opened:
        each.close()


def park(project, count, inner="1! [[sender]]\n"):
    """The gates of that many items, in the order in which they are asked."""
    project.write("storage/rows.csv", "name\n" + "".join(f"LEAD-{n}\n" for n in range(count)))
    project.flow(inner, "inner")
    return in_item_order(project.run("1. [[flow:inner]]\n   each: rows of storage/rows.csv\n", code=3).record)


def in_item_order(record):
    return sorted(record["waiting"], key=lambda gate: gate["step"])


def lead(text):
    return re.search(r"LEAD-\d+", text)[0]


def test_a_lone_gate_asks_for_a_note_and_a_question_for_its_answer(project, model, terminal):
    project.flow("1. [[writer]]\n2! [[sender]]\n   loop: 1\n3. [[titler]]\n   ask: Which title?\n")
    shown = (tty := terminal("run", "main")).read()
    assert "RESULT-writer" in shown and "1 of" not in shown
    assert "or later?" in tty.reply("what")
    assert "A note for the agents" in tty.reply("n")
    tty.reply("SHORTER")
    assert "Which title?" in tty.reply("y GENTLY")
    tty.reply("THE-TITLE")
    assert tty.code() == 0
    for agent, words in [("writer", "SHORTER"), ("sender", "GENTLY"), ("titler", "THE-TITLE")]:
        assert words in model.of(agent)[-1].conversation


@pytest.mark.parametrize("gated", ["1! [[tool:post]]", "1! [[flow:inner]]", "1! [[a]]\n2. [[tool:post]]"])
def test_an_approval_asks_for_no_note(project, terminal, gated):
    project.script("post", "print('POSTED')")
    project.flow("1. [[tool:post]]\n", "inner")
    project.flow(f"{gated}\n")
    (tty := terminal("run", "main")).read()
    assert "POSTED" in tty.reply("y") and tty.code() == 0


def test_many_gates_are_stepped_through_and_all_approves_only_the_rest(project, model, terminal):
    gates = park(project, 6)
    tty = terminal("resume", "last")
    assert "(1 of 6)" in tty.read()
    assert "(2 of 6)" in tty.reply("y, GENTLY")
    assert "(3 of 6)" in tty.reply("")
    shown = tty.reply("n not this one")
    assert "(4 of 6)" in shown and "all (3) or quit?" in shown
    assert "all (3) or quit?" in tty.reply("all good") and len(project.status()["waiting"]) == 4
    assert "approved 3 gates" in tty.reply("all") and tty.code() == 3
    noted = {lead(request.conversation): "GENTLY" in request.conversation for request in model.requests}
    assert noted == {lead(gates[n]["preview"]): n == 0 for n in (0, 3, 4, 5)}
    assert project.status()["waiting"] == [gates[1]]


def test_a_pipeline_s_gates_come_in_item_order_and_a_rejection_goes_on(project, model, terminal):
    project.write("storage/rows.csv", "name\nLEAD-0\nLEAD-1\n")
    release = threading.Event()
    model.on("drafter", lambda r: Reply("draft", hold=release) if "LEAD-0" in r.conversation else "draft")
    project.flow("1. [[drafter]]\n   each: rows of storage/rows.csv\n2! [[sender]]\n   each: results\n")
    tty = terminal("run", "main")
    model.wait_for("drafter")
    while not project.status()["waiting"]:
        continue
    release.set()
    assert lead(tty.read()) == "LEAD-0" and "(2 of 2)" in tty.reply("n")
    tty.reply("y")
    assert tty.code() == 0 and [lead(request.conversation) for request in model.of("sender")] == ["LEAD-1"]


def test_quit_acts_on_what_was_decided_and_asks_no_more(project, model, terminal):
    gates = park(project, 3, "1. [[sender]]\n   ask: Which tone?\n")
    (tty := terminal("resume", "last")).read()
    tty.reply("WARM")
    assert "2 questions" in tty.reply("quit") and tty.code() == 3
    assert ["WARM" in request.conversation for request in model.requests] == [True]
    assert in_item_order(project.status()) == gates[1:]


def test_ctrl_c_keeps_the_decisions_but_starts_nothing(project, model, terminal):
    gates = park(project, 3)
    (tty := terminal("resume", "last")).read()
    tty.reply("y")
    time.sleep(0.3)  # Python can miss a signal that comes between its prompt and its read
    tty.process.send_signal(signal.SIGINT)
    assert "what you decided is saved" in tty.read() and tty.code() == 3 and not model.requests
    assert in_item_order(project.drive("resume", "last", code=3).record) == gates[1:]
    assert len(model.requests) == 1


def test_a_gate_decided_elsewhere_meanwhile_is_passed_over(project, model, terminal):
    first, *_ = park(project, 2)
    (tty := terminal("resume", "last")).read()
    project.drive("approve", "last", "--gate", first["id"], code=3)
    shown = tty.reply("n")
    assert "not recorded" in shown and "(2 of 2)" in shown
    tty.reply("y")
    assert tty.code() == 0 and len(model.requests) == 2


def test_an_excepted_gate_is_not_asked_about(project, terminal):
    held, *_ = park(project, 2)
    tty = terminal("approve", "last", "--all", "--except", held["id"])
    assert "waiting for you" not in tty.read() and tty.code() == 3


def test_a_rejection_that_ends_the_run_ends_the_questions(project, terminal):
    project.flow("1! [[sender]]\n1! [[poster]]\n")
    tty = terminal("run", "main")
    assert "(1 of 2)" in tty.read()
    assert "waiting for you" not in tty.reply("n") and tty.code() == 1
