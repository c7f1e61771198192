"""A forked command must be the same to a test as one in a new interpreter."""

import signal
import subprocess
import threading

import pytest

from support import forks
from support.model import Reply

pytestmark = pytest.mark.skipif(not forks.ENABLED, reason="commands are not forked")

PROGRAM = """
import atexit, os, sys, tempfile
from foldrun import program

@program
async def main(ctx):
    atexit.register(print, "AT-EXIT", file=sys.stderr)
    return repr({expression})
"""


def value_of(project, expression):
    project.write("p.py", PROGRAM.format(expression=expression))
    outcome = project.drive("run", "p.py")
    assert outcome.err.endswith("AT-EXIT\n")
    return outcome.record["result"]


def test_a_fork_sees_what_a_new_interpreter_sees(project):
    project.env["TMPDIR"] = str(project.home)
    seen = "dict(os.environ), os.getcwd(), sys.argv, sys.path, tempfile.gettempdir(), sys.stdout.encoding"
    forked = value_of(project, f"({seen})")
    project.fork = False
    assert value_of(project, f"({seen})") == forked


def test_commands_in_a_row_have_different_hash_seeds(project):
    assert len({value_of(project, "hash('a')") for _ in range(forks.SERVERS)}) == forks.SERVERS


@pytest.mark.parametrize(
    ("name", "value", "forked"),
    [("OTHER", "x", True), ("PYTHONUTF8", "1", False), ("TZ", "UTC", False), ("LANG", "C", False)],
)
def test_a_variable_that_is_read_at_the_start_gets_a_new_interpreter(project, name, value, forked):
    project.env[name] = value
    process = project.start("--version")
    assert (isinstance(process, forks.Fork), project.finish(process).code) == (forked, 0)


def test_a_fork_reads_its_input_and_can_be_waited_for_and_killed(project, model):
    project.flow("1. [[writer]]\n")
    model.on("writer", Reply(hold=threading.Event()))
    process = project.start("run", "main", "--task", "-", stdin=subprocess.PIPE)
    with pytest.raises(subprocess.TimeoutExpired):
        process.communicate("FROM-STDIN", timeout=0.05)
    model.wait_for("writer")
    assert "FROM-STDIN" in model.requests[0].text
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0)
    process.kill()
    assert process.wait() == -signal.SIGKILL


def test_a_command_that_looks_at_a_live_run_gets_a_new_interpreter(project, model):
    project.flow("1. [[writer]]\n")
    model.on("writer", Reply(hold=threading.Event()))
    project.start("run", "main")
    model.wait_for("writer")
    assert value_of(project, "sys.orig_argv[1:3]") == "['-m', 'foldrun']"
