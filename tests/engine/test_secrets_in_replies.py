"""A secret that a model spells out itself."""

import json

from support.model import call

LONG = "harbour-lantern-42"


def test_it_reaches_no_record_journal_or_file(project, model):
    project.write(".env", f"LONG={LONG}\nSHORT=none\n")
    project.agent("worker", "tools: [files]\nsecrets: [LONG, SHORT]")
    model.on("worker", call("Write", file_path="storage/a", content=LONG), f"none but {LONG}")
    record = project.run("1. [[worker]]\n").record
    assert record["result"] == "none but [masked secret]" and LONG not in json.dumps(record)
    assert not (project.root / "storage/a").exists()
    kept = [file for file in (project.root / ".foldrun").rglob("*") if file.is_file()]
    assert kept and not [file for file in kept if LONG.encode() in file.read_bytes()]
