"""Whether a live process drives a run. The operating system frees the lock however its holder ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from foldrun.diagnostics import UserError

# A reader holds the lock for an instant to see whether it is free.
READER_GRACE_SECONDS = 0.5


class AlreadyDriven(UserError):
    pass


@contextmanager
def owning(folder: Path, run_id: str, patience: float = READER_GRACE_SECONDS) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file(folder, run_id), thread_local=False)
    try:
        lock.acquire(timeout=patience, poll_interval=0.005)
    except Timeout:
        raise AlreadyDriven(
            f"run {run_id} is being driven by another process", f"watch it with `foldrun status {run_id}`"
        ) from None
    try:
        yield
    finally:
        lock.release()


def is_driven(folder: Path, run_id: str) -> bool:
    try:
        with owning(folder, run_id, patience=0):
            return False
    except AlreadyDriven:
        return True


def lock_file(folder: Path, run_id: str) -> Path:
    return folder / "locks" / run_id
