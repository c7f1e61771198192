"""Posts the approved digest."""

import json
import sys
from pathlib import Path


def send(text: str) -> None:
    """Replace this with a call to your chat or mail service. It must raise if the post fails."""
    with Path("storage/channel.md").open("a", encoding="utf-8") as channel:
        channel.write(f"{text}\n\n")


[digest] = json.load(sys.stdin.buffer)["previous"]
send(digest["result"])
print("The digest was posted.")
