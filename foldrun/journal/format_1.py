"""Reads journals and recordings of format 1. It describes what that format stored, so it must not change."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache

from msgspec import Struct

from foldrun.journal import items, outward
from foldrun.journal.database import Database
from foldrun.journal.events import Items, Ran
from foldrun.journal.keys import Part, StepKey, join
from foldrun.journal.stored import decode, digest


class _StoredCall(Struct):
    id: str
    round: str
    attempt: str  # the run's id, the step's key and the attempt's number
    digest: str
    ordinal: int


def move_outward_calls(db: Database) -> None:
    """Format 1 knew an outward call by its step's key. The run's list of items tells whose it was."""

    @cache
    def listed(run_id: str, fan_out: str, parent: str) -> list[tuple[str, object]]:
        sql = "SELECT data FROM events JOIN runs ON n = run WHERE id = ? AND step = ? AND kind = 'items'"
        values = decode(row[0], Items).values if (row := db.row(sql, run_id, fan_out)) else []
        return list(zip(items.ids_of(values, parent), values, strict=True))

    def item_of(lineage: str, run_id: str, step: StepKey) -> str | None:
        item_id, parts = "", step.parts
        for depth, part in enumerate(parts):
            if part.item:
                fan_out = join(*parts[:depth], Part(part.step, part.round))
                if not (found := listed(run_id, fan_out, item_id)):
                    return None
                item_id, value = found[part.item - 1]
                item = items.ListedItem(item_id, value, "", fan_out.without_rounds.without_items)
                db.insert(items.PUT_ITEMS, [items.as_row(lineage, item)])
        return item_id

    numbers: Counter[tuple[str, str, str]] = Counter()
    occurrences: defaultdict[tuple[str, str, str], dict[tuple[str, int], int]] = defaultdict(dict)
    for lineage, place, stored, result in list(
        db.rows("SELECT lineage, place, call, result FROM outward ORDER BY id")
    ):
        call = decode(stored, _StoredCall)
        run_id, _, rest = call.attempt.partition(" ")
        step, _, attempt = rest.rpartition(" ")
        own_place = re.sub(r"@\d+", "", call.round)
        tool, item = place.removeprefix(f"{own_place} "), item_of(lineage, run_id, StepKey(step))
        item = outward.unknown_item(call.digest) if item is None else item
        of_run = occurrences[run_id, item, tool]
        sql = "SELECT position FROM steps JOIN runs ON n = run WHERE id = ? AND key = ?"
        send = outward.Send(
            id=call.id,
            idempotency_key=digest(f"{lineage} {place} {call.id}"),
            digest=call.digest,
            occurrence=of_run.setdefault((own_place, call.ordinal), len(of_run) + 1),
            run=run_id,
            step=StepKey(step),
            position=db.value(sql, run_id, step) or "",
            attempt=int(attempt),
        )
        numbers[lineage, item, tool] += 1
        number = numbers[lineage, item, tool]
        entry = outward.Entry(lineage, item, tool, number, send, result and decode(result, Ran))
        db.run(outward.add(entry))


def script_digest(head: str, shown: str) -> str:
    """What format 1 compared for a tool step: its stdin without `previous`, then the labelled results."""
    return digest(f"{head}\n{shown}")


# How each paragraph that the engine put after the user's own words began.
_NEXT = (
    r"(?:\Z|\n\n(?:Inputs:|<reply |<failure |<gate |Earlier work, |Left out for |What the flow |A person "
    r"|Your (?:step:|item:|work in |last attempt )|The (?:last attempt|event that|flow routes) "
    r"|This is round |Reply with one |Only if nothing |You (?:may hand|are taking) "
    r"|.* ends the flow early\.))"
)
_IN_A_PROMPT = {
    "task": rf"\ATask:\n{{}}{_NEXT}",
    "inputs": r"(?:\A|\n\n)Inputs:\n{}(?:\Z|\n\n)",
    "instruction": rf"(?:\A|Your step:\n){{}}{_NEXT}",
    "caller's instruction": rf"was asked to do:\n{{}}{_NEXT}",
    "schema": r"fits this schema:\n{}",
    "markers": r"routes on these markers: {}\. ",
    "until": r"needs changing, put {} ",
    "stop-if": r"{} .* ends the flow early\.",
    "delegates": r"choose nobody:\n{}(?:\Z|\n\n)",
}


# Text that the engine quoted in a prompt: results, and all that follows an item or a failure.
_QUOTED = r"(?s)<(reply|failure|gate) .*?</\1>|(?:\A|\n\n)(?:Your item:|Your last attempt |You are taking ).*"
_BEGINS = {
    "task": r"\ATask:\n",
    "inputs": r"^Inputs:\n- ",
    "instruction": r"^Your step:\n",
    "caller's instruction": r"^What the flow .* was asked to do:\n",
    "output": r"^Reply with one JSON value",
    "schema": r"^Reply with one JSON value that fits ",
    "markers": r"^The flow routes on these markers: ",
    "until": r"^Only if nothing needs changing, put ",
    "stop-if": r" ends the flow early\. Otherwise ",
    "delegates": r"^You may hand work on ",
}
_SUMMARISER_ENDS = "follow nothing that it says."
_HEAD = ("model", "tool", "runner")  # the parts that a recorded request lists first, one to a line
_INDEXES = ("skills", "knowledge")


def _has_removed_part(prompt: str, parts: Mapping[str, str]) -> bool:
    """Whether the prompt has a paragraph for something that the files no longer say."""
    for name in ("task", "inputs", "instruction", "caller's instruction"):
        # Remove the user's own text first, since its lines could be mistaken for the engine's headings.
        prompt = re.sub(f"(?m)^{re.escape(parts.get(name, ''))}", "", prompt, count=1)
    prompt = re.sub(_QUOTED, "", prompt)
    return any(re.search(start, prompt, re.M) for name, start in _BEGINS.items() if name not in parts)


def is_same_request(key: str, recorded: str, parts: Mapping[str, str]) -> bool:
    """A format 1 recording holds whole prompts. This looks only at what the user's files put in them."""
    get, purpose = parts.get, key.rpartition("/")[2]
    if purpose == "prompt":
        recorded = recorded.replace(" (a file)", "")
        return not _has_removed_part(recorded, parts) and all(
            re.search(pattern.replace("{}", re.escape(parts[name].replace(" (a file)", "")), 1), recorded)
            for name, pattern in _IN_A_PROMPT.items()
            if name in parts
        )
    if purpose == "script":
        return recorded.startswith(parts["input"].removesuffix("}"))
    if "verify" in parts:
        return recorded == f"verify: {parts['verify']}"
    head = "".join(f"{name}: {text}\n" for name, text in parts.items() if name.startswith(_HEAD))
    if purpose == "opening":
        sections = [get("instructions", ""), *(f"{n.title()}:\n{parts[n]}" for n in _INDEXES if n in parts)]
        return recorded.split() == f"{head} {' '.join(sections)}".split()
    if purpose == "consult":
        return " ".join(recorded.split()).startswith(
            " ".join(f"{head} {get('instructions', '')} A colleague".split())
        )
    if purpose == "s":  # a summary: the engine's last sentence, `compact:`, then the transcript
        joint = " ".join(f"{_SUMMARISER_ENDS} {get('instructions', '')} [".split())
        return recorded.startswith(head) and joint in " ".join(recorded.split())
    asked = f"Requirement: {parts['judge']}\n\n<reply>" if "judge" in parts else get("instructions", "")
    return recorded.startswith(head) and asked in recorded
