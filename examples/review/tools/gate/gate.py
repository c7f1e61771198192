"""Turns the verdict into the run's exit code."""

import json
import sys

previous = json.load(sys.stdin.buffer)["previous"]
verdict = next((step["data"] for step in previous if step["status"] == "completed"), None)
if verdict is None:
    sys.exit("the review did not finish")
if blockers := sum(finding["severity"] == "blocker" for finding in verdict["findings"]):
    sys.exit(f"blockers: {blockers}; see outputs/comment.md")
print("No blockers.")
