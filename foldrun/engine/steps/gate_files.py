"""The files that a gate shows with a reply, since the step behind it may send them."""

import re
from contextlib import suppress

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.run import Run
from foldrun.journal.events import Returned
from foldrun.journal.records import StepRecord
from foldrun.system.files import file_version

LARGEST_SHOWN = 20_000  # bytes
_NAMED = re.compile(r"(?<![\w/])outputs/[\w./-]*\w")
_KEPT = re.compile(r"(?:workspace/)?(?:outputs|storage)/")


def with_its_files(run: Run, record: StepRecord) -> StepRecord:
    """The record, with the files that its agent wrote and the outputs that it names added to its reply."""
    events = run.log.journal.events_of_step(run.log.number, record.key)
    calls = (call for event in events if (call := event.read(Returned)) and call.tool in ("Write", "Edit"))
    written = [call.file.path for call in calls if call.file and _KEPT.match(call.file.path)]
    paths = dict.fromkeys([*written, *_NAMED.findall(record.result or "")])
    files = [text for path in paths if (text := _shown(run, path))]
    return replace(record, result="\n\n".join([record.result or "", *files])) if files else record


def _shown(run: Run, path: str) -> str | None:
    """A short text file's text, or else its size and digest. None if there is no such file."""
    with suppress(UserError, OSError):
        if (file := run.resources.step_env("gate", None).readable(path)).is_file():
            if (size := file.stat().st_size) <= LARGEST_SHOWN:
                with suppress(UnicodeError):
                    return run.mask(f"The file {path}:\n\n{file.read_bytes().decode()}")
            return run.mask(f"The file {path}: {size:,} bytes, digest {file_version(file)}")
    return None
