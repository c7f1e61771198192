"""What a rerun does about a tool call that an earlier run made."""

from pathlib import Path

from msgspec.structs import replace

from foldrun.engine.effects import EffectRequest, Found, taken
from foldrun.engine.run import ActiveStep
from foldrun.journal.earlier_runs import EarlierRuns, index_entry
from foldrun.journal.events import Returned, Reused
from foldrun.journal.stored import digest, encode
from foldrun.messages import ToolCall
from foldrun.system import files
from foldrun.system.files import file_version
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Tool
from foldrun.tools.call import canonical, file_of


class ToolRequest(EffectRequest[Returned]):
    """Decides whether a rerun makes a tool call again, as it does for most tools.

    A tool with a `definition` takes its recorded result, and a write that a reused reply asks for may be
    skipped. `earlier_call` is where that reply asked for it before.
    """

    def __init__(
        self,
        active: ActiveStep,
        step_env: StepEnvironment,
        tool: Tool | None,
        call: ToolCall,
        earlier_call: Reused | None,
    ) -> None:
        super().__init__(Returned)
        self._active, self._env, self._tool, self._call = active, step_env, tool, call
        self._earlier_call = earlier_call

    def entry(self, result: Returned) -> str | None:
        if result.result.is_error:  # an error may be temporary, so a rerun makes the call again
            return None
        if file := self._shared_file():
            self._active.run.earlier.runs.add_write(self._digest_of(file), result)
            return index_entry(self._digest_of(file), "")
        return index_entry(request, self._active.job.item_id) if (request := self._digest()) else None

    def reused(self, earlier: EarlierRuns) -> Found[Returned] | None:
        if file := self._shared_file():
            skipped = self._earlier_call and self._skipped_write(earlier, file, self._earlier_call)
            return Found(skipped, self.entry(skipped)) if skipped else None
        request, job = self._digest(), self._active.job
        if not request or (self._is_remember and not self._earlier_call):
            return None
        for found in earlier.find(request, Returned, job.key, job.item_id):
            if self._copy_rest(found.value, found.run_id):
                return taken(found, self._answering(found.value), request, job.item_id)
        return None

    @property
    def _is_remember(self) -> bool:
        return self._tool is not None and self._call.name == "remember" and not self._tool.source

    def _digest(self) -> str:
        tool, run = self._tool, self._active.run
        if not tool or not (tool.definition or (self._is_remember and not run.spec.test)):
            return ""
        # The run's inputs are in the digest only for a script, since no other tool can read them.
        inputs = tool.send and [run.spec.inputs, run.folder.version_of_inputs(run.spec.inputs)]
        definition = tool.definition and tool.definition()
        call = [definition, self._call.name, canonical(self._call.arguments), inputs]
        return digest(encode(call).replace(run.log.id, ""), 12)

    def _shared_file(self) -> Path | None:
        """The file that the call writes, if it is one that outlasts the run."""
        tool = self._tool
        file = file_of(tool, self._call.arguments) if tool and tool.file and not tool.read_only else None
        return None if file is None or self._env.run_folder.is_private(file) else file

    def _digest_of(self, file: Path) -> str:
        return digest(ascii(["write", self._env.policy.shown(file)]), 12)

    def _skipped_write(self, earlier: EarlierRuns, file: Path, then: Reused) -> Returned | None:
        """The earlier result of a write that should be skipped, or None to write the file again."""
        assert self._tool
        run, now = self._active.run, file_version(file)
        writes = earlier.writes(self._digest_of(file), now)
        returned = writes.calls.get((then.run, then.step, then.key))
        if returned is None or (use := returned.file) is None:
            return None
        is_edit = not self._tool.content
        holds_it = now == use.after or (is_edit and now != use.before and use.after in writes.built_on(now))
        if holds_it:
            return self._answering(returned)
        if self._env.policy.keeps_state(file) and not run.spec.test:
            # State is kept, unless it came from another rerun whose replies this one does not take.
            writers = writes.written_by.get(now)
            writes.is_rewound |= bool(writers and then.run not in writers and not is_edit)
            return None if writes.is_rewound else self._answering(returned)
        # A file's mtime can lag the clock a little. A change made just after the run began may then be
        # mistaken for a person's earlier edit, which is the safe mistake: the file is kept.
        if not now or now in writes.versions or file.stat().st_mtime >= run.began_at:
            return None
        # The flow's own script may have changed the file. That script runs again, and needs the same start.
        if not (is_edit or returned.kept) and run.stored_files.was_left_by_a_command(file):
            return None
        step = self._active.job.step.name
        self._active.note(f"{use.path} has changed since {step} wrote it, so it was not written again")
        return self._answering(replace(returned, kept=True))

    def _answering(self, returned: Returned) -> Returned:
        return replace(returned, result=replace(returned.result, call_id=self._call.id), took=0)

    def _copy_rest(self, returned: Returned, run_id: str) -> bool:
        """Copies the file with the rest of a truncated result from the earlier run. False if it is gone."""
        folder = self._env.run_folder.path
        if returned.saved:
            try:
                files.write_text(
                    folder / returned.saved, (folder.with_name(run_id) / returned.saved).read_bytes().decode()
                )
            except OSError:
                return False
        return True
