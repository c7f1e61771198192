"""Lays out the digest, and bookmarks the updates that it covers."""

import json
import os
import re
import sys
from pathlib import Path

BOOKMARK = Path("state/weekly.json")


def plain(text: str) -> str:
    """One line in which nothing reads as a link, HTML or a heading."""
    return re.sub(r"[\\`*<\[]|^#", r"\\\g<0>", " ".join(text.split()))


steps = {step["agent"]: step for step in json.load(sys.stdin.buffer)["previous"]}
items = json.loads(Path("outputs/items.json").read_bytes())
today = os.environ["FOLDRUN_DATE"]

title, opening = steps["titler"]["data"]["title"], steps["editor"]["result"]
lines = [f"# {plain(title)}", "", f"*Weekly digest, {today}*", "", plain(opening)]
for status in dict.fromkeys(item["status"] for item in items):
    lines += ["", f"## {plain(status)}", ""]
    lines += [
        f"- **{plain(item['headline'])}** ({plain(item['team'])}): {plain(item['update'])}"
        for item in items
        if item["status"] == status
    ]
lines.append("")

updates = [item["update"] for item in items]
if BOOKMARK.exists():
    last = json.loads(BOOKMARK.read_bytes())
    new = sum(update not in last["updates"] for update in updates)
    lines.append(f"Updates: {len(updates)}, with {new} new since the digest of {last['date']}.")
else:
    lines.append(f"Updates: {len(updates)}. This is the first digest.")

digest = "\n".join(lines) + "\n"
Path("outputs/digest.md").write_text(digest, encoding="utf-8")
BOOKMARK.write_text(json.dumps({"date": today, "updates": updates}, indent=2), encoding="utf-8")
sys.stdout.buffer.write(digest.encode())
