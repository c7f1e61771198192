import json
import shutil

import pytest

from support.model import Reply, call

FLOW = """
    1. [[scorer]] — score it
       each: rows of storage/rows.csv
    1? [[flaky]]
    2. [[writer]] — write
       verify: echo x >> state/ran
    3! [[tool:export]]
    """


@pytest.fixture
def recorded(project, model):
    project.write("storage/rows.csv", "n\nAAA\nBBB\n")
    (project.root / "memory").mkdir()
    project.script(
        "export",
        "open('state/ran', 'a').write('x')\nopen('outputs/o.bin', 'wb').write(b'\\xff')\nprint('A\\nB')",
    )
    project.agent("expert")
    project.agent("writer", "agents: [expert]")
    model.on("scorer", lambda r: Reply("late", delay=0.1) if "AAA" in r.conversation else "early")
    model.on("flaky", Reply("no", status=400))
    model.on("writer", call("consult_expert", question="?"), call("remember", title="T", fact="F"), "DRAFT")
    project.run(FLOW, "--record", "main.json", code=3)
    record = project.drive("approve", "last").record
    for folder in (".foldrun", "outputs", "state"):
        shutil.rmtree(project.root / folder)
    del project.env["TEST_KEY"]
    model.requests.clear()
    return record


def outline(record):
    return [(step["key"], step["status"], step["result"], step["error"]) for step in record["steps"]]


def test_a_replay_needs_no_key_runs_nothing_and_gives_the_same_record(project, model, recorded):
    replayed = project.run(None, "--replay", "main.json").record
    assert outline(replayed) == outline(recorded) and replayed["cost_usd"] == 0
    assert not model.requests and not (project.root / "state/ran").exists()
    assert (project.root / "outputs/o.bin").read_bytes() == b"\xff"


@pytest.mark.parametrize(
    ("path", "old", "new", "told"),
    [
        ("flows/main.md", "score it", "rate it", "+instruction: rate it"),
        ("flows/main.md", "echo x", "echo y", "+verify: command: echo y"),
        ("flows/main.md", "3! [[tool:export]]", "", "did not run: tool:export"),
        ("flows/main.md", "3! [[tool:export]]", "3. [[expert]]", "does not have"),
        ("agents/expert/agent.md", "---\nd", "---\nmodel: max\nd", "+model: max"),
        ("agents/writer/agent.md", "agents:", "tools: [read]\nagents:", "+tools: Read"),
    ],
)
def test_a_change_fails_the_replay_with_a_diff(project, recorded, path, old, new, told):
    project.write(path, project.read(path).replace(old, new))
    assert told in project.run(None, "--replay", "main.json", code=1).err


def test_two_recordings_of_one_conversation_are_the_same_file(project, model):
    project.write("storage/rows.csv", "n\n" + "".join(f"{n}\n" for n in range(8)))
    for name in ("a.json", "b.json"):
        project.run("1. [[scorer]]\n   each: rows of storage/rows.csv\n", "--record", name)
    assert project.read("a.json") == project.read("b.json") and "Today is" not in project.read("a.json")


def test_a_file_that_is_no_recording_is_neither_replayed_nor_overwritten(project):
    project.flow("1. [[writer]]\n")
    project.write("newer.json", json.dumps({"foldrun_recording": 99}))
    assert "newer foldrun" in project.cli("run", "main", "--replay", "newer.json").err
    for option in ("--replay", "--record"):
        assert project.cli("run", "main", option, "flows/main.md").code == 2
    assert project.cli("run", "main", "--replay", "missing.json").code == 2
    assert project.read("flows/main.md") == "1. [[writer]]\n"


def test_a_replay_replaces_no_real_output(project, recorded):
    project.write("outputs/o.bin", "TODAY")
    assert project.run(None, "--replay", "main.json").record["delivered"] == []
    assert [file.read_text() for file in (project.root / "outputs").iterdir()] == ["TODAY"]


def test_a_recording_holds_none_of_the_engines_own_wording(project, recorded):
    recording = project.read("main.json")
    assert "score it" in recording
    assert not [words for words in ("Your step", "Your item", "<reply", "A colleague") if words in recording]


OPTIONAL_FAN_OUT = "1. [[writer]]\n2? [[scorer]]\n   each: lines\n"


def test_an_optional_fan_out_that_the_recording_lacks_fails_the_replay(project):
    project.run("1. [[writer]]\n", "--record", "main.json")
    assert "the recording has no result" in project.run(OPTIONAL_FAN_OUT, "--replay", "main.json", code=1).err


def test_items_that_could_not_be_listed_fail_in_the_same_way_in_a_replay(project, model):
    model.on("writer", '{"n": 1}')
    flow = "1. [[writer]]\n   output: json\n2? [[scorer]]\n   each: items\n"
    recorded = project.run(flow, "--record", "main.json").record
    assert "needs one array" in recorded["steps"][1]["error"]
    assert outline(project.run(None, "--replay", "main.json").record) == outline(recorded)
