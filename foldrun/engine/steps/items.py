"""Where a fan-out's items come from."""

from itertools import islice, takewhile
from pathlib import Path
from threading import Event

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.effects import Drift, EffectRequest
from foldrun.engine.job import Failed, Job, groups_of, work_of
from foldrun.engine.run import ActiveStep, Run, environment_of
from foldrun.engine.steps.files import listed_files, with_files_of_today
from foldrun.engine.steps.handoff import replies_of
from foldrun.engine.steps.masked_items import masked_items
from foldrun.journal.database import JournalError
from foldrun.journal.events import Failure, Items, ResultRef
from foldrun.messages import Json
from foldrun.patterns import lazy_pattern
from foldrun.tools.content import in_thread
from foldrun.workspace.item_keys import check_keys
from foldrun.workspace.plan import FanOut

MOST_ITEMS = 1_000_000
FAILED_KEY = "items/failed"
_LIST_MARKER = lazy_pattern(r"(?:[-*+•]|\d{1,9}[.)])(?:\s+(?:\[[ xX]\]\s+)?|$)")
_FENCE_OR_RULE = lazy_pattern(r"(?:`{3,}|~{3,})[^`]*|[-*_]{3,}")


async def listed_items(active: ActiveStep, each: FanOut) -> Items | Failed:
    """The fan-out's items. If they cannot be listed, the failure is recorded on the fan-out's own row."""
    try:
        items = await active.effect("items", EffectRequest(Items), lambda: _items_to_run(active, each))
    except JournalError:
        raise
    except (UserError, OSError) as error:
        active.fail(failed := _why_unlisted(active, error), FAILED_KEY)
        return failed
    for text in items.notes if isinstance(items, Items) else ():
        active.note(text)
    return items


def _why_unlisted(active: ActiveStep, error: Exception) -> Failed:
    """A replay fails as its recording did. If that has no such failure, not even `?` excuses the step."""
    run = active.run
    if run.replay and (recorded := run.replay.get(active.job.key, FAILED_KEY, Failure)):
        return Failed(recorded.reason)
    # Format 1 did not record failures to list items, so in its replay a missing list is not drift.
    is_drift = isinstance(error, Drift) and not run.reads_loosely
    return Failed(run.mask(str(error)), "final" if is_drift else "work")


async def _items_to_run(active: ActiveStep, each: FanOut) -> Items:
    if each.new:
        from foldrun.engine.steps.held_items import take

        listed = await _gather(active, replace(each, max=None))  # `max:` counts only the new ones
        items = take(active.run, active.job, each, listed)
    elif each.over in ("rows", "files") and (before := active.run.retried_items(active.job)):
        return await with_files_of_today(active, before)
    else:
        items = await _gather(active, each)
    if count := active.run.spec.sample:
        from foldrun.engine.steps.sample import sampled

        return sampled(items, count)
    return items


async def _gather(active: ActiveStep, each: FanOut) -> Items:
    run, job, most = active.run, active.job, min(each.max or MOST_ITEMS + 1, MOST_ITEMS + 1)
    if each.over == "files":
        return _checked(await listed_files(active, each.path or "", most), each)
    if each.over == "rows":
        return _checked(await _rows(run, job, each, most), each)
    if each.over == "lines":
        # Only the group just before counts: if it failed, an older group's lines must not become items.
        group = work_of(job.results)
        sources = [ref for ref in (group.refs if group else ()) if ref.produced]
        values = []
        for record in [record for ref in sources for record in await replies_of(run.log, ref)]:
            lead_in, rest = split_lead_in(record.result or "")
            values += lines_of(rest)
            if lead_in:
                active.note(f"left out the line above the list from {record.agent}: {lead_in[:200]!r}")
            if strays := _outside_list(rest):
                shown = ", ".join(repr(line[:200]) for line in strays[:3])
                active.note(f"lines outside the list from {record.agent} are items too, such as {shown}")
    else:
        sources = _nearest_json(job)
        values = [value for ref in sources for value in await _array(run, ref)]
    items = Items(values[:most], max(len(values) - most, 0), [str(ref.key) for ref in sources])
    names = ", ".join(ref.agent for ref in sources)
    are_data = any(ref.agent.startswith("tool:") for ref in sources)
    return _checked(masked_items(run, job, items, names, are_data=are_data), each)


def _checked(items: Items, each: FanOut) -> Items:
    if len(items.values) > MOST_ITEMS:
        raise UserError(f"a fan-out takes at most {MOST_ITEMS:,} items", "split the input, or set `max:`")
    if each.key:
        check_keys(items.values, each)
    return items


def split_lead_in(reply: str) -> tuple[str, str]:
    """A first line such as "Here are the topics:" introduces the list under it, and is no item."""
    first, _, rest = reply.strip().partition("\n")
    introduces = first.rstrip("*_ \r").endswith((":", "：")) and not _LIST_MARKER.match(first)
    return (first.strip(), rest) if introduces and _LIST_MARKER.match(rest.lstrip()) else ("", reply)


def _outside_list(reply: str) -> list[str]:
    """The lines with no list marker, such as a sign-off, in a reply that is mostly a list."""
    plain = [line for line in reply.split("\n") if not _LIST_MARKER.match(line.strip())]
    strays = lines_of("\n".join(plain))
    return strays if 2 * len(strays) <= len(lines_of(reply)) else []


def lines_of(reply: str) -> list[str]:
    lines = (line.strip() for line in reply.split("\n"))
    bare = (_without_marker(line) for line in lines if not _FENCE_OR_RULE.fullmatch(line))
    return [line for line in bare if line]


def _without_marker(line: str) -> str:
    return line[marker.end() :] if (marker := _LIST_MARKER.match(line)) else line


async def _rows(run: Run, job: Job, each: FanOut, most: int) -> Items:
    from foldrun.tables.read import read_rows

    path = each.path or ""
    file = (await environment_of(run, job)).readable(path)
    if not file.is_file():
        raise UserError(f"there is no table at {path}", "put it there, then resume")
    # The run's copy of a file input has lost its name, and with it the suffix.
    given = run.spec.files.get(file.name) if path.startswith("inputs/") else None
    name = Path(given).name if given and Path(given).suffix else path
    notes: list[str] = []
    table = read_rows(
        file, note=notes.append, sheet=each.sheet, columns=each.columns, encoding=each.encoding, name=name
    )

    def read(abandoned: Event) -> tuple[list[Json], int]:
        rows = takewhile(lambda _: not abandoned.is_set(), table)
        kept = list(islice(rows, most))
        return kept, sum(1 for _ in rows) if len(kept) <= MOST_ITEMS else 0

    kept, dropped = await in_thread(read)
    items = Items(kept, dropped, [], notes=[run.mask(text) for text in notes])
    return masked_items(run, job, items, path, are_data=False)


def _nearest_json(job: Job) -> list[ResultRef]:
    for group in groups_of(job.results):
        if not group.judges and (found := [h for h in group.refs if (h.json or h.row) and h.produced]):
            return found
    raise UserError(
        "no earlier step produced JSON for `each: items`", "the step that would was skipped or failed"
    )


async def _array(run: Run, ref: ResultRef) -> list[Json]:
    values: list[Json] = []
    # The first reply of each kind: one that is a single item, and one that holds a list of items.
    first_of: dict[bool, str] = {}
    for record in await replies_of(run.log, ref):
        if (data := record.data) is None and ref.row:
            raise UserError(
                "`each: items` needs JSON, and the last step for each item before it gave text",
                "use `each: results` to go on with the same items",
            )
        arrays = {k: v for k, v in data.items() if isinstance(v, list)} if isinstance(data, dict) else {}
        first_of.setdefault(isinstance(data, list) or len(arrays) == 1, record.key)
        if len(first_of) > 1:
            raise UserError(
                f"`each: items` finds one array in {first_of[True]}, but not in {first_of[False]}",
                "require the array in that step's `schema:`, or use `each: results` to keep each reply whole",
            )
        if isinstance(data, list):
            values += data
        elif len(arrays) == 1:
            values += arrays.popitem()[1]
        elif ref.fanned:
            values.append(data)
        else:
            found = f"{len(arrays)} arrays ({', '.join(arrays)})" if arrays else "no array"
            raise UserError(
                f"`each: items` needs one array, and the JSON from {ref.agent} has {found}",
                "give that step a `schema:` for an array, or for an object with one array",
            )
    return values
