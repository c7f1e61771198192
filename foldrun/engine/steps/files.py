"""The files that a step is given: its item's, and the inputs that `attach:` names."""

import asyncio
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.effects import EffectRequest
from foldrun.engine.job import Failed, Job
from foldrun.engine.run import ActiveStep, environment_of
from foldrun.journal.events import Attached, Items
from foldrun.journal.items import ListedFile
from foldrun.messages import Json, StoredFile
from foldrun.system.files import file_digest
from foldrun.system.paths import PathPolicy
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.content import refuse_huge
from foldrun.workspace.plan import AgentStep

RERUN = "`foldrun rerun` lists the files again, and pays only for what is new"


async def listed_files(active: ActiveStep, pattern: str, most: int) -> Items:
    from foldrun.documents.folder import files_in

    run = active.run
    policy = (await environment_of(run, active.job)).policy
    found = await asyncio.to_thread(files_in, pattern, policy)
    if found.subfolders:
        deeper = f"{pattern.rstrip('/')}/**"
        active.note(f"the folders inside {pattern} were left out; `files in {deeper}` takes their files too")
    if names := found.left_out:
        shown = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")
        active.note(f"hidden or unfinished files in {pattern} were left out: {shown}")
    files = []
    # Files are read 50 at a time, so that Ctrl-C can take effect in between.
    for first in range(0, len(paths := found.paths[:most]), 50):
        batch = (listed_file(path, policy) for path in paths[first : first + 50])
        files += await asyncio.to_thread(list, batch)
    files = [ListedFile(run.mask(file.path), file.digest, file.size) for file in files]
    return Items(file_items(files), len(found.paths) - len(files), [], files)


async def with_files_of_today(active: ActiveStep, items: Items) -> Items:
    """For a retry, since a file may have been mended under the same name."""
    policy = (await environment_of(active.run, active.job)).policy
    files = await asyncio.to_thread(list, (listed_file(file.path, policy) for file in items.files))
    return replace(items, files=files)


def file_items(files: list[ListedFile]) -> list[Json]:
    from foldrun.documents.folder import from_root

    return [{"path": from_root(file.path), "name": file.path.rpartition("/")[2]} for file in files]


def listed_file(path: str, policy: PathPolicy) -> ListedFile:
    """A file that cannot be read is listed with no digest, so that it fails as an item of its own."""
    # The path policy strips spaces and reads backslashes as slashes, so a name with those cannot be opened.
    # Nor can one that is not Unicode. Such characters are shown as U+FFFD.
    printable = re.sub(r"[\ud800-\udfff\\]|\s$", "\ufffd", path)
    if printable == path:
        with suppress(UserError, OSError):
            if os.path.isfile(file := policy.readable(path)):
                return ListedFile(path, file_digest(file), file.stat().st_size)
    return ListedFile(printable)


async def given_files(
    active: ActiveStep, step: AgentStep, step_env: StepEnvironment
) -> tuple[StoredFile, ...]:
    """The step's files, read once for all its attempts. Raises UserError for one that cannot be sent."""
    job, inputs = active.job, list(_inputs(active.job, step))
    if not (inputs or job.frame.file):
        return ()
    if inputs:
        versions = active.run.folder.version_of_inputs
        active.compare("files", lambda: {path: "".join(versions({path: path})) for path in inputs})

    async def perform() -> Attached:
        files = []
        for path in inputs:
            async with active.run.input_lock:  # the lock makes a fan-out's items convert each file only once
                if path not in active.run.input_files:
                    active.run.input_files[path] = await _stored(active, step_env, path, None)
            files.append(active.run.input_files[path])
        if listed := job.frame.file:
            files.append(await _stored(active, step_env, listed.path, listed))
        return Attached(tuple(files))

    attached = active.attached or await active.effect("files", EffectRequest(Attached), perform)
    assert not isinstance(attached, Failed)
    active.attached = attached
    return attached.files


def size_of_files(active: ActiveStep) -> int:
    """The bytes that an agent's step will hold in memory while it calls its model."""
    job, folder = active.job, active.run.folder.path
    if not isinstance(job.step, AgentStep) or not (job.frame.file or job.step.attach) or active.run.replay:
        return 0
    inputs = (folder / path for path in _inputs(job, job.step))
    own = job.frame.file.size if job.frame.file else 0
    return own + sum(os.path.getsize(file) for file in inputs if os.path.isfile(file))


async def check_unchanged(
    listed: ListedFile, step_env: StepEnvironment, *, may_be_gone: bool = False
) -> None:
    """Raises UserError if the file changed after it was listed, since a script or a CLI opens it itself."""
    if not may_be_gone or step_env.readable(listed.path).exists():
        _compare(listed, await asyncio.to_thread(file_digest, _found(listed.path, step_env)))


def _inputs(job: Job, step: AgentStep) -> Iterator[str]:
    """The paths of the inputs that `attach:` names, without optional ones that were not given."""
    return (str(path) for name in step.attach if (path := job.frame.inputs.get(name)))


def _found(path: str, step_env: StepEnvironment) -> Path:
    if os.path.isfile(file := step_env.readable(path)):
        return file
    if "\ufffd" in path:
        raise UserError(f"{path} has a character in its name that a path cannot hold", "rename it, and rerun")
    raise UserError(f"{path} is {'not a regular file' if os.path.exists(file) else 'not there'}", RERUN)


def _compare(listed: ListedFile, digest: str) -> None:
    if digest != listed.digest:
        raise UserError(f"{listed.path} has changed since it was listed", RERUN)


async def _stored(
    active: ActiveStep, step_env: StepEnvironment, path: str, listed: ListedFile | None
) -> StoredFile:
    from foldrun.documents.convert import Content, content_of
    from foldrun.documents.folder import from_root

    run, name, file = active.run, from_root(path), _found(path, step_env)
    refuse_huge(file.stat().st_size, name, "have a script shrink or split it")

    def read() -> tuple[str, Content]:
        data = file.read_bytes()
        if listed:
            _compare(listed, hashlib.sha256(data).hexdigest())
        # Taking out a PDF's text is slow, so it is done only where there is a secret to look for.
        search_pdf = bool(run.spec.secrets) or step_env.secrets.dotenv_has_others
        content = content_of(data, name, step_env.secrets, search_pdf=search_pdf)
        return hashlib.sha256(content.data).hexdigest(), content

    digest, content = await asyncio.to_thread(read)
    run.log.keep_file(digest, content.data)
    return StoredFile(name, content.media_type, digest, content.tokens, shared=listed is None)
