"""`remember`: one learned fact a file."""

import json
import os
import re
import unicodedata

from foldrun.diagnostics import UserError
from foldrun.messages import Json
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, flag, spec, text
from foldrun.tools.builtin.files import refuse_mask, save
from foldrun.tools.call import sole_writer
from foldrun.workspace.resolving.documents import memory_folder

LONGEST_FACT = 20_000  # characters
_LONGEST_TITLE = 200
# The index of memory skips files named readme or index, and the other names are devices on Windows.
_RESERVED = r"readme|index|con|prn|aux|nul|com\d|lpt\d"
_SPEC = spec(
    "remember",
    "Save one fact for later runs, which see its title in their index of memory.",
    {"title": text("A few words that name the fact"), "fact": text("The fact, complete in itself")},
    replace=flag("Correct the fact that already has this title"),
)


def remember_tool(step_env: StepEnvironment) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        title, fact = " ".join(arguments["title"].split()), arguments["fact"].strip()
        if not title or not fact:
            raise UserError("a memory needs both a title and a fact")
        if len(title) > _LONGEST_TITLE or len(fact) > LONGEST_FACT:
            raise UserError(f"a title holds at most {_LONGEST_TITLE} characters, and a fact {LONGEST_FACT}")
        refuse_mask(f"{title}\n{fact}", step_env)
        title = "".join(filter(str.isprintable, title))
        head = f"---\ntitle: {json.dumps(title, ensure_ascii=False)}\n---\n".encode()
        body = f"{fact}\n".encode(errors="replace")
        with sole_writer(step_env):
            return _keep(step_env, title, head, body, arguments.get("replace"))

    return Tool(spec=_SPEC, run=run)


def _keep(step_env: StepEnvironment, title: str, head: bytes, body: bytes, replace: bool | None) -> Output:
    """Save the fact under the first name that is free, unless it is there already or replaces another."""
    policy = step_env.policy
    folder = memory_folder(policy.root, policy.folder) or policy.root / "memory"
    stem, number, note = _stem(title), 1, ""
    while True:
        path = folder / (f"{stem}.md" if number == 1 else f"{stem}-{number}.md")
        name = policy.shown(path)
        if not os.path.lexists(path):
            break
        saved = b""
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as source:
                saved = source.read(len(head + body) + 1)
        if saved == head + body:
            return Output(f"That is already remembered, in {name}.")
        if saved.startswith(head):
            if replace:
                break
            note = f" {name} has the same title and a different fact, and was kept."
        number += 1
    save(step_env.writable(str(path)), name, head + body, step_env)
    return Output(f"Remembered in {name}.{note}")


def _stem(title: str) -> str:
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", title).lower())
    stem = "-".join(words)[:60].rstrip("-") or "fact"
    return f"{stem}-fact" if re.fullmatch(_RESERVED, stem) else stem
