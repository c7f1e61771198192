"""Child processes: their output is bounded, and neither they nor their own children outlive foldrun."""

import asyncio
import atexit
import errno
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import IO, TypeAlias

from msgspec import Struct

from foldrun.diagnostics import UserError
from foldrun.system.secrets import Secrets

CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
)
INHERITED_VARIABLES = (
    *CERTIFICATE_VARIABLES,
    *("HOME", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
    *("SYSTEMROOT", "COMSPEC", "PATHEXT", "TEMP", "TMP", "USERPROFILE", "APPDATA", "LOCALAPPDATA"),
)
STDOUT_LIMIT = 32_000_000  # bytes; a process that prints more is ended
STDERR_KEPT = 1_000_000  # bytes, from the end
_OVERFLOW_KEPT = 100_000  # bytes, from the start of a stdout that passed the limit
_GRACE = 0.25  # seconds for a process to tidy up, or for its children to finish writing
_START_HINTS = {
    errno.ENOENT: "install it, or put it on PATH",
    errno.E2BIG: "put long text in a file and pass its path",
}
_PIPE_BYTES = 2**16

Stdin: TypeAlias = str | IO[bytes]  # a file is read from its current position


class Finished(Struct, frozen=True):
    code: int  # never 0 for a process that foldrun had to end; negative for a signal
    stdout: str
    stderr: str
    timed_out: bool = False


class ChildProcess(asyncio.SubprocessProtocol):
    """A running process that leads its own process group. `child_process` starts one."""

    def __init__(self, grace: float, by_line: bool) -> None:
        self._grace, self._by_line = grace, by_line
        self.stdout, self._stderr = bytearray(), bytearray()
        self._lines_end = 0  # how much of `stdout` is whole lines, which `lines` may take
        self.open_pipes = {1, 2}
        self.overflowed = self._stderr_cut = False
        self.exited = asyncio.Event()
        self.over = asyncio.Event()  # it has exited, or has overflowed and must be ended
        self.drained = asyncio.Event()  # both pipes have closed
        self._news = asyncio.Event()  # there is more output, a pipe has closed, or it has exited
        self._has_room = asyncio.Event()  # on stdin
        self._has_room.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        stdin = transport.get_pipe_transport(0)
        assert isinstance(stdin, asyncio.WriteTransport)
        self._transport, self._stdin = transport, stdin
        _live_groups.add(transport.get_pid())
        _tell_reaper()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._stderr += data
            self._stderr_cut |= len(self._stderr) > STDERR_KEPT
            del self._stderr[:-STDERR_KEPT]
        elif not self.overflowed:
            if self._by_line and (newline := data.rfind(b"\n")) >= 0:
                self._lines_end = len(self.stdout) + newline + 1
            self.stdout += data
            if len(self.stdout) - self._lines_end > STDOUT_LIMIT:
                del self.stdout[self._lines_end + _OVERFLOW_KEPT :]
                self.overflowed = True
                self.over.set()
            self._news.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.open_pipes.discard(fd)
        if fd == 1 and not self.overflowed:
            self._lines_end = len(self.stdout)  # the last line needs no line break
        if not self.open_pipes:
            self.drained.set()
        self._news.set()

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def process_exited(self) -> None:
        for event in (self.exited, self.over, self._news):
            event.set()

    @property
    def is_over(self) -> bool:
        return self.over.is_set()

    @property
    def code(self) -> int:
        return self._transport.get_returncode() or 0

    @property
    def stderr(self) -> str:
        """The last lines, unmasked."""
        return self._stderr[-20_000:].decode(errors="replace")

    def masked_stderr(self, secrets: Secrets) -> str:
        text = secrets.mask(self._stderr.decode(errors="replace"))
        return f"[earlier output dropped]\n{text[secrets.margin :]}" if self._stderr_cut else text

    async def lines(self, seconds: float | None) -> list[str]:
        """Take the lines printed since the last call. Waits up to `seconds` if there are none."""
        if not self._lines_end and not self.is_over:
            await within(seconds, self._news)
        self._news.clear()
        text = self.stdout[: self._lines_end].decode(errors="replace")
        del self.stdout[: self._lines_end]
        self._lines_end = 0
        lines = text.removesuffix("\n").split("\n") if text else []
        return [line.removesuffix("\r") for line in lines]

    def write(self, text: str) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(text.encode(errors="replace"))

    async def feed(self, source: IO[bytes]) -> None:
        """Write all of `source` at the pace that the process reads it, then close stdin."""
        try:
            while not self._stdin.is_closing() and (part := source.read(_PIPE_BYTES)):
                self._stdin.write(part)
                await self._has_room.wait()
        except OSError:
            self.over.set()  # end the process, or it would take a part of its input for the whole
            raise
        self.close_stdin()

    def close_stdin(self) -> None:
        self._stdin.close()

    async def end(self) -> None:
        """Ask the process to stop, then kill its whole group."""
        if self._transport.is_closing():
            return
        leader = self._transport.get_pid()
        try:
            if not self.exited.is_set():
                _signal_group(leader, force=False)
                await within(self._grace, self.exited)
        finally:
            _signal_group(leader, force=True)
            _live_groups.discard(leader)
            _tell_reaper()
            try:
                await self.exited.wait()
                # A child that left the group may hold the pipes open for ever, so the wait is bounded.
                await within(_GRACE, self.drained)
            finally:
                if self._stdin.get_write_buffer_size():
                    self._stdin.abort()
                self._transport.close()


@asynccontextmanager
async def child_process(
    argv: Sequence[str], cwd: Path, env: Mapping[str, str], *, grace: float = 2, by_line: bool = True
) -> AsyncIterator[ChildProcess]:
    """Start a process, and end it on leaving; `grace` is the seconds between SIGTERM and SIGKILL.

    With `by_line`, stdout is read through `lines`, and STDOUT_LIMIT applies to each line.
    """
    # The reaper (see _REAPER) is started before the process, to shorten the time in which a crash would leave
    # the process running.
    _tell_reaper()
    process = ChildProcess(grace, by_line)
    starting = asyncio.ensure_future(
        asyncio.get_running_loop().subprocess_exec(
            lambda: process, *argv, cwd=cwd, env=env, start_new_session=True
        )
    )
    try:
        # Shielded: if cancelled halfway, asyncio would kill the process but not its children.
        await asyncio.shield(starting)
    except ValueError as error:
        raise UserError(f"cannot pass that text to {argv[0]}: {error}") from error
    except OSError as error:
        raise cannot_start(argv[0], error) from error
    except asyncio.CancelledError:
        with suppress(OSError, ValueError):
            await starting
            await process.end()
        raise
    try:
        yield process
    finally:
        await process.end()


def cannot_start(program: str, error: OSError) -> UserError:
    return UserError(f"cannot start {program}: {error.strerror}", _START_HINTS.get(error.errno or 0, ""))


async def run_process(
    argv: Sequence[str],
    cwd: Path,
    env: Mapping[str, str],
    secrets: Secrets,
    *,
    stdin: Stdin = "",
    timeout: float | None = None,
) -> Finished:
    """Run a process to its end, and mask what it printed."""
    async with child_process(argv, cwd, env, grace=_GRACE, by_line=False) as process:
        source = BytesIO(stdin.encode(errors="replace")) if isinstance(stdin, str) else stdin
        feeding = asyncio.create_task(process.feed(source))
        try:
            timed_out = not await within(timeout, process.over)
            if process.exited.is_set():
                await within(_GRACE, process.drained)
        finally:
            if not feeding.cancel():
                feeding.result()  # raises if the input could not be read
    stdout = secrets.mask(process.stdout.decode("utf-8-sig", errors="replace"))
    stderr = process.masked_stderr(secrets)
    if process.overflowed:
        stdout = stdout[: max(0, len(stdout) - secrets.margin)]
        why = f"printed more than {STDOUT_LIMIT // 1_000_000} MB; write that much to a file in outputs/"
    elif timed_out:
        why = f"timed out after {timeout:g}s"
    else:
        return Finished(process.code, stdout, stderr)
    return Finished(process.code or 1, stdout, with_note(stderr, f"the process {why}"), timed_out)


def with_note(stderr: str, note: str) -> str:
    return f"{stderr.rstrip()}\nfoldrun: {note}\n".lstrip("\n")


def most_processes() -> int:
    """How many processes may run at once. Each holds three pipes, and model calls need sockets too."""
    if sys.platform == "win32":
        return 32
    import resource

    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 128 if descriptors == resource.RLIM_INFINITY else max(1, min(128, descriptors // 10))


async def within(seconds: float | None, event: asyncio.Event) -> bool:
    """Wait that long at most for the event, and say whether it is set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def _signal_group(leader: int, *, force: bool) -> None:
    if sys.platform == "win32":
        # A forced kill does nothing on Windows: the leader may have exited by then, and its id may belong to
        # another process.
        if not force:
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(leader)], capture_output=True, check=False)
    else:
        # macOS answers EPERM for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL if force else signal.SIGTERM)


# The reaper is a shell that is sent the live process groups, a line for each change. Its stdin closes
# however foldrun ends, even by SIGKILL, and it then kills the groups on the last line.
_REAPER = 'live=$(tail -n 1); [ -z "$live" ] || kill -s KILL -- $live'
_live_groups: set[int] = set()


def _tell_reaper() -> None:
    if sys.platform != "win32":
        # The reaper matters only if foldrun itself is killed, so a failure here is ignored.
        with suppress(OSError):
            _reaper().write(f"{' '.join(f'-{leader}' for leader in _live_groups)}\n".encode())


@cache
def _reaper() -> IO[bytes]:
    process = subprocess.Popen(
        ["/bin/sh", "-c", _REAPER],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd="/",
        env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
        start_new_session=True,
    )
    atexit.register(process.communicate)
    assert process.stdin
    return process.stdin
