"""Writes the scored leads as a CSV in which no cell is a formula."""

import csv
import json
import re
import sys
from typing import Any

# Some locales split a line at semicolons or tabs, so a cell can also start after one of those.
FORMULA_START = re.compile(r"""(^|[;\t\r\n])([ "]*[=+\-@＝＋－＠])""")
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


def as_text(cell: object) -> str:
    return FORMULA_START.sub(r"\1'\2", CONTROL.sub(" ", str(cell)))


def outcome(step: dict[str, Any]) -> tuple[str, object, str]:
    if step["status"] == "completed":
        return "scored", step["data"]["score"], step["data"]["reason"]
    return "failed", "", step["error"]


steps = json.load(sys.stdin.buffer)["previous"]
if not steps:
    sys.exit("the CSV has no leads: add a row under its header")
steps.sort(key=lambda step: -step["data"]["score"] if step["status"] == "completed" else 1)
columns = list(dict.fromkeys(column for step in steps for column in step["item"]))

# The byte order mark tells Excel that this is UTF-8.
with open("outputs/scored.csv", "w", encoding="utf-8-sig", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(map(as_text, [*columns, "fit_status", "fit_score", "fit_reason"]))
    for step in steps:
        lead = [step["item"].get(column, "") for column in columns]
        writer.writerow(map(as_text, [*lead, *outcome(step)]))

failed = sum(step["status"] != "completed" for step in steps)
print(f"outputs/scored.csv: {len(steps) - failed:,} scored, {failed:,} failed")
