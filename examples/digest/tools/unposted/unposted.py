"""Lists the feed's items that no digest has covered."""

import csv
import json
import sys
from pathlib import Path

POSTED = Path("state/posted.json")

posted = set(json.loads(POSTED.read_bytes())) if POSTED.exists() else set()
with Path("inputs/feed").open(encoding="utf-8-sig", newline="") as feed:
    rows = list(csv.DictReader(feed))
if not all(row.get("id") and row.get("text") and None not in row for row in rows):
    sys.exit("each row of the feed needs an id and a text; put a text with commas in quotes")
if len({row["id"] for row in rows}) < len(rows):
    sys.exit("two rows of the feed have the same id")

new = {row["id"]: row["text"] for row in rows if row["id"] not in posted}
# The feed may grow while the digest awaits approval, so `post` marks these ids and no others.
Path("outputs/batch.json").write_text(json.dumps(list(new)), encoding="utf-8")
# Nested in JSON, an item's own words cannot be taken for the marker.
print(json.dumps({"items": list(new.values())} if new else "NOTHING-NEW", ensure_ascii=False))
