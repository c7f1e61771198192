import asyncio
import io
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from foldrun.diagnostics import UserError
from foldrun.system import processes
from foldrun.system.secrets import MASK
from support.step_envs import put, step_env_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LINGER = "sleep 60 & echo $! > storage/pid.tmp; mv storage/pid.tmp storage/pid; echo begun"


def shell(step_env, command, **options):
    return asyncio.run(step_env.shell(command, **options))


def eventually(holds):
    deadline = time.monotonic() + 10
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


def lingerer_is_gone(root):
    def gone():
        try:
            return ") Z " in Path(f"/proc/{int((root / 'storage/pid').read_text())}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return (root / "storage/pid").exists()

    return eventually(gone)


def test_a_process_sees_the_paths_that_an_agent_does(tmp_path):
    put(tmp_path, "agents/worker/scripts/x", "own ")
    put(tmp_path, "knowledge/k", "known")
    step_env = step_env_in(tmp_path)
    command = """
        echo 1 >> storage/a; echo 2 >> ../../storage/a; echo 3 >> workspace/storage/a
        mkdir -p state outputs; echo o > outputs/o; echo s > scratch; cat scripts/x ../../knowledge/k
    """
    assert shell(step_env, command) == processes.Finished(0, "own known", "")
    assert (tmp_path / "storage/a").read_text() == "1\n2\n3\n"
    assert [step_env.readable(path).read_text() for path in ("outputs/o", "scratch")] == ["o\n", "s\n"]
    assert [path.name for path in (tmp_path / "agents/worker").iterdir()] == ["scripts"]


def test_files_in_a_remade_outputs_folder_are_not_stranded(tmp_path):
    step_env = step_env_in(tmp_path)
    shell(step_env, "rm -rf outputs storage; mkdir outputs; echo 1 > outputs/a")
    assert shell(step_env, "cp outputs/a storage/b").code == 0
    assert step_env.run_folder.deliver().copied == ["outputs/a"]
    assert (tmp_path / "storage/b").exists()


def test_a_file_where_a_folder_belongs_is_a_clear_error(tmp_path):
    put(tmp_path, "state")
    with pytest.raises(UserError, match=r"cannot set up the folder.*state"):
        shell(step_env_in(tmp_path), "true")


def test_the_environment_is_minimal_and_holds_no_provider_key(tmp_path, monkeypatch):
    monkeypatch.setenv("UNRELATED", "x")
    put(tmp_path, ".env", "CRM=crm-424242\nOPENAI_API_KEY=made-up-1\nLAB_KEY=made-up-2")
    step_env = step_env_in(tmp_path, inputs={"n": 3}, secrets=("CRM", "OPENAI_API_KEY", "LAB_KEY", "ABSENT"))
    step_env.secrets.withhold("made-up-2")
    finished = shell(step_env, "env; cat workspace/.env >&2; exit 1")
    env = dict(line.split("=", 1) for line in finished.stdout.splitlines())
    assert not {"UNRELATED", "OPENAI_API_KEY", "LAB_KEY"} & set(env)
    assert [env[name] for name in ("CRM", "FOLDRUN_AGENT", "FOLDRUN_RUN_ID")] == [MASK, "worker", "r1"]
    assert json.loads(env["FOLDRUN_INPUTS"]) == {"n": 3}
    assert "made-up" not in finished.stderr
    assert "LAB_KEY is a model provider's key" in finished.stderr
    assert "ABSENT is not set" in finished.stderr


def test_inputs_too_long_for_a_variable_come_in_a_file(tmp_path):
    step_env = step_env_in(tmp_path, inputs={"text": "x" * 200_000})
    assert len(json.loads(shell(step_env, 'cat "$FOLDRUN_INPUTS_FILE"').stdout)["text"]) == 200_000


def test_a_file_on_stdin_is_read_only_as_fast_as_the_process_takes_it(tmp_path):
    step_env, source = step_env_in(tmp_path), io.BytesIO(b"x" * 20_000_000)
    assert asyncio.run(step_env.run(["head", "-c", "3"], stdin=source)).stdout == "xxx"
    assert source.tell() < 2_000_000
    source.seek(0)
    assert asyncio.run(step_env.run(["wc", "-c"], stdin=source)).stdout.strip() == "20000000"


def test_a_stdin_that_cannot_be_read_to_its_end_is_an_error(tmp_path):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise OSError("the disk failed")
            return super().read(size)

    with pytest.raises(UserError, match="the disk failed"):
        asyncio.run(step_env_in(tmp_path).run(["cat"], stdin=Failing(b"part")))


def test_large_stdin_never_blocks(tmp_path):
    step_env, text = step_env_in(tmp_path), "é" * 2_000_000
    assert shell(step_env, "cat", stdin=text).stdout == text
    assert shell(step_env, "echo unread", stdin=text) == processes.Finished(0, "unread\n", "")


def test_a_background_child_neither_hangs_nor_outlives_it(tmp_path):
    assert shell(step_env_in(tmp_path), LINGER) == processes.Finished(0, "begun\n", "")
    assert lingerer_is_gone(tmp_path)


def test_a_timeout_ends_even_what_ignores_the_signal(tmp_path):
    finished = shell(step_env_in(tmp_path), f"trap '' TERM; {LINGER}; wait", timeout=0.5)
    assert finished.timed_out
    assert finished.code
    assert "timed out after 0.5s" in finished.stderr
    assert finished.stdout == "begun\n"
    assert lingerer_is_gone(tmp_path)


def test_cancelling_ends_the_group(tmp_path):
    async def cancel():
        task = asyncio.create_task(step_env_in(tmp_path).shell(f"{LINGER}; wait"))
        await asyncio.to_thread(eventually, (tmp_path / "storage/pid").exists)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    assert lingerer_is_gone(tmp_path)


def engine(root, body):
    setup = "import asyncio, pathlib; from support.step_envs import step_env_in\n"
    setup += f"step_env = step_env_in(pathlib.Path({str(root)!r}))\n"
    return subprocess.Popen([sys.executable, "-c", setup + body], cwd=Path(__file__).parents[1])


def test_killing_foldrun_ends_its_processes(tmp_path):
    # Its stdin closes once foldrun knows its id. Nothing can end it in the instant before that.
    with engine(tmp_path, f"asyncio.run(step_env.shell('cat; {LINGER}; wait'))") as process:
        assert eventually((tmp_path / "storage/pid").exists)
        process.kill()
    assert lingerer_is_gone(tmp_path)


def test_a_wide_fan_out_fits_in_few_descriptors(tmp_path):
    body = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
async def main():
    finished = await asyncio.gather(*(step_env.run(["cat"], stdin=str(n)) for n in range(100)))
    assert [int(each.stdout) for each in finished] == list(range(100))
asyncio.run(main())
"""
    assert engine(tmp_path, body).wait() == 0


def test_endless_output_fails_clearly(tmp_path):
    finished = shell(step_env_in(tmp_path), "yes")
    assert finished.code
    assert "printed more than 32 MB" in finished.stderr
    assert len(finished.stdout) <= 100_000


def printed_lines(tmp_path, command):
    async def read():
        lines = []
        async with processes.child_process(["/bin/sh", "-c", command], tmp_path, {}) as process:
            while not process.is_over:
                lines += await process.lines(None)
        return lines + await process.lines(0), process.overflowed

    return asyncio.run(read())


def test_lines_come_whole_however_they_are_written(tmp_path):
    command = r"printf 'a'; sleep 0.05; printf 'b\r\n\nc'"
    assert printed_lines(tmp_path, command) == (["ab", "", "c"], False)


@pytest.mark.parametrize(
    ("command", "expected"),
    [("yes abc | head -n 500", (["abc"] * 500, False)), ("echo abc; cat /dev/zero", (["abc"], True))],
)
def test_the_limit_applies_to_each_line(tmp_path, monkeypatch, command, expected):
    monkeypatch.setattr(processes, "STDOUT_LIMIT", 1000)
    assert printed_lines(tmp_path, command) == expected


def test_a_cut_leaves_no_piece_of_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "STDERR_KEPT", 1000)
    step_env = step_env_in(tmp_path)
    step_env.secrets.protect("head-of-it-TAIL")
    finished = shell(step_env, "cat >&2", stdin="head-of-it-TAIL" + "." * 991 + "cause")
    assert "TAIL" not in finished.stderr
    assert finished.stderr.endswith("cause")


@pytest.mark.parametrize(
    ("argv", "told"),
    [
        (["no-such-program"], "put it on PATH"),
        (["echo", "a\0"], "null"),
        (["echo", "x" * 200_000], "in a file"),
    ],
)
def test_what_cannot_start_says_why(tmp_path, argv, told):
    with pytest.raises(UserError, match=told):
        asyncio.run(step_env_in(tmp_path).run(argv))
