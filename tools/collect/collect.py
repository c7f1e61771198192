"""Joins each row to its headline, and lists the updates for the next step."""

import json
import sys
from pathlib import Path

COLUMNS = ("team", "status", "update")

items = []
for step in json.load(sys.stdin.buffer)["previous"]:
    row = {column.strip().lower(): value.strip() for column, value in step["item"].items()}
    if missing := [column for column in COLUMNS if column not in row]:
        sys.exit(f"storage/updates.csv has no column named {' or '.join(missing)}")
    items.append(row | step["data"] | {"status": row["status"].capitalize() or "Other"})
if not items:
    sys.exit("storage/updates.csv has no updates: add a row under its header")

Path("outputs/items.json").write_text(json.dumps(items, indent=2), encoding="utf-8")
print("This week's updates:")
for item in items:
    print(f"- {item['update']}")
