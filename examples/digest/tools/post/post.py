"""Posts the approved digest, and only then marks its items as posted."""

import json
import sys
from pathlib import Path

POSTED = Path("state/posted.json")


def send(text: str) -> None:
    """Replace this with a call to your chat or mail service. It must raise if the post fails."""
    with Path("storage/channel.md").open("a", encoding="utf-8") as channel:
        channel.write(f"{text}\n\n")


[digest] = json.load(sys.stdin.buffer)["previous"]
batch = json.loads(Path("outputs/batch.json").read_bytes())
posted = json.loads(POSTED.read_bytes()) if POSTED.exists() else []
if not set(batch).isdisjoint(posted):
    sys.exit("another digest has covered some of these items since: start a new run")

send(digest["result"])

# Written aside and renamed, so that a crash cannot leave half a list.
draft = POSTED.with_suffix(".new")
draft.write_text(json.dumps(posted + batch, indent=2), encoding="utf-8")
draft.replace(POSTED)
print(f"Items posted: {len(batch)}")
