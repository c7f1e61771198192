"""A recording: a run's requests and results as a JSON file that reads well in a diff."""

import base64
from collections import Counter, defaultdict
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.json import decode

from foldrun.diagnostics import UserError
from foldrun.journal import events
from foldrun.journal.events import Event
from foldrun.journal.schema import BARE_EVENTS
from foldrun.journal.store import Journal
from foldrun.journal.stored import encode
from foldrun.messages import Json

FORMAT = 2
# The events that come from outside the engine, and so are recorded. A replay recomputes all others.
_RECORDED = (
    *(events.Requested, events.Answered, events.Returned, events.Ran, events.Checked, events.Decision),
    *(events.Items, events.Failure, events.Summary, events.Halved, events.Heard, events.Claim),
    *(events.Attached, events.Window),
)
# Fields that differ between two runs with the same conversation, or that only a rerun needs.
_VOLATILE_FIELDS = (
    "took",
    "session",
    "memory",
    "reused",
    "file",
    "saved",
    "worst",
    "batch_saved",
    "at",
    "kept",
)
_LINES, _PAIRS, _TEXT = "$lines", "$pairs", "$text"


class _File(Struct, kw_only=True):
    foldrun_recording: int
    target: str = ""
    steps: dict[str, list[tuple[str, str, Json]]] = {}  # key, kind, value
    texts: dict[str, Json] = {}  # requests that several steps share
    outputs: dict[str, Json] = {}


class Recording(Struct):
    format: int
    steps: dict[str, dict[str, Event]]
    requests: dict[tuple[str, str], str]  # by step and effect
    outputs: dict[str, bytes]


def dump(journal: Journal, run_id: str, outputs: dict[str, bytes]) -> bytes:
    run, kinds = journal.number(run_id), {shape.kind_name for shape in _RECORDED}
    by_step: defaultdict[str, dict[str, Event]] = defaultdict(dict)
    for event in journal.events(run):
        if event.key and event.kind in kinds:
            by_step[event.step][event.key] = event
    uses = Counter(e.data for own in by_step.values() for e in own.values() if e.kind == "request")
    file = _File(foldrun_recording=FORMAT, target=journal.spec(run_id).target)
    for step in sorted(by_step, key=_flow_order(journal, run).__getitem__):
        file.steps[step] = []
        for event in _stable_order(list(by_step[step].values())):
            if requested := event.read(events.Requested):
                value = _split(journal.text(run, requested.name))
                if uses[event.data] > 1:
                    file.texts[requested.name], value = value, {_TEXT: requested.name}
            else:
                value = _split(
                    {k: part for k, part in decode(event.data).items() if k not in _VOLATILE_FIELDS}
                )
            file.steps[step].append((event.key, event.kind, value))
    file.outputs = {path: _stored_file(content) for path, content in sorted(outputs.items())}
    return msgspec.json.format(msgspec.json.encode(file), indent=1) + b"\n"


def load(path: Path) -> Recording:
    from foldrun.workspace.text import read_text

    hint = "make one with `foldrun run NAME --record FILE`"
    try:
        plain = decode(read_text(path))
        if plain["foldrun_recording"] > FORMAT:
            raise UserError(f"{path} was recorded by a newer foldrun", "upgrade foldrun")
        return _recording(msgspec.convert(plain, _File))
    except (msgspec.DecodeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a foldrun recording: {error}", hint) from error


def _recording(file: _File) -> Recording:
    outputs = {name: _file_bytes(value) for name, value in file.outputs.items()}
    recording = Recording(file.foldrun_recording, {step: {} for step in file.steps}, {}, outputs)
    texts = {name: _joined(text) for name, text in file.texts.items()}
    for step, own in file.steps.items():
        for key, kind, value in own:
            value = texts[value[_TEXT]] if isinstance(value, dict) and _TEXT in value else _joined(value)
            if kind == "request":
                # Format 1 kept the part of a prompt that a fan-out's items share as a request of its own.
                place = step, key.removesuffix("?").removesuffix("/shared")
                start, is_start = recording.requests.get(place), key.endswith("/shared?")
                parts = (value, start) if is_start else (start, value)
                recording.requests[place] = "\n\n".join(filter(None, parts))
            else:
                value = value if isinstance(value, dict) else {BARE_EVENTS[kind]: value}
                recording.steps[step][key] = event = Event(0, step, key, kind, 0, encode(value))
                event.body  # noqa: B018  (a damaged file is refused now, not halfway through the replay)
    return recording


def _flow_order(journal: Journal, run: int) -> defaultdict[str, str]:
    positions: defaultdict[str, str] = defaultdict(str)
    for row in journal.steps(run):
        positions[row.record.key] = row.position
        if row.fan_out:
            positions.setdefault(row.fan_out, row.position.rpartition(".")[0])
    return positions


def _stable_order(events: list[Event]) -> list[Event]:
    """Calls that ran at once are listed by number, whichever ended first."""
    first_seen: dict[str, int] = {}
    for event in events:
        first_seen.setdefault(_turn_of_call(event.key), event.seq)
    return sorted(events, key=lambda event: (first_seen[_turn_of_call(event.key)], event.key))


def _turn_of_call(key: str) -> str:
    turn, is_call, _ = key.partition("/c")
    return turn + is_call


def _split(value: Json) -> Json:
    """Turn each text of several lines into a list of lines, so that a diff shows which changed."""
    if isinstance(value, str):
        return {_LINES: value.split("\n")} if "\n" in value else value
    if isinstance(value, list):
        return [_split(part) for part in value]
    if not isinstance(value, dict):
        return value
    if value.keys() & {_LINES, _PAIRS, _TEXT}:
        return {_PAIRS: [[name, _split(part)] for name, part in value.items()]}
    return {name: _split(part) for name, part in value.items()}


def _joined(value: Json) -> Json:
    if isinstance(value, list):
        return [_joined(part) for part in value]
    if not isinstance(value, dict):
        return value
    if _LINES in value:
        return "\n".join(value[_LINES])
    return {name: _joined(part) for name, part in (value[_PAIRS] if _PAIRS in value else value.items())}


def _stored_file(content: bytes) -> Json:
    try:
        return _split(content.decode())
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(content).decode()}


def _file_bytes(value: Json) -> bytes:
    joined = _joined(value)
    return joined.encode() if isinstance(joined, str) else base64.b64decode(joined["base64"])
