"""Prints the change under review."""

import json
import subprocess
import sys
from pathlib import Path


def diff_since(base: str) -> bytes:
    command = ["git", "diff", "--no-color", "--no-ext-diff", "--end-of-options", f"{base}...HEAD", "--"]
    git = subprocess.run(command, capture_output=True, check=False)
    if git.returncode:
        reason = git.stderr.decode(errors="replace").partition("\n")[0]
        sys.exit(f"git cannot compare {base} with HEAD; it needs a repository with both histories: {reason}")
    return git.stdout


inputs = json.load(sys.stdin.buffer)["inputs"]
try:
    diff = Path(inputs["patch"]).read_bytes() if inputs["patch"] else diff_since(inputs["base"])
except OSError as error:
    sys.exit(f"cannot get the diff: {error}")
if not diff.strip():
    sys.exit(f"there is no change to review in {inputs['patch'] or inputs['base'] + '...HEAD'}")
sys.stdout.buffer.write(diff)
