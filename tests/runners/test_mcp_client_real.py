"""The real Claude Code calls a flow through `foldrun mcp`. The scripted model plays both sides."""

import json
import subprocess
import sys

import pytest

from support.model import call
from support.request import mark

pytestmark = pytest.mark.real_cli


def test_claude_code_calls_a_flow(project, model, quiet_env):
    project.flow("---\ndescription: Writes a note.\ninputs:\n  topic: string\n---\n1. [[writer]]\n", "note")
    model.on("caller", call("mcp__foldrun__note", topic="THE-TOPIC"), "ALL-DONE")
    env = project.env | quiet_env | {"ANTHROPIC_API_KEY": "dummy-key-7c41e9", "ANTHROPIC_BASE_URL": model.url}

    env["ENABLE_TOOL_SEARCH"] = "false"  # or a tool's description is sent only once the model searches for it

    def claude(*arguments):
        ran = subprocess.run(
            ["claude", *arguments],
            cwd=project.home,
            env=env,
            input="",
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    claude("mcp", "add", "foldrun", "--", sys.executable, "-m", "foldrun", "-C", str(project.root), "mcp")
    allowed = ["--allowedTools", "mcp__foldrun__note"]
    assert "ALL-DONE" in claude("-p", "Write a note.", "--append-system-prompt", mark("caller"), *allowed)
    assert "THE-TOPIC" in model.of("writer")[0].conversation
    assert "Writes a note." in json.dumps(model.of("caller")[0].body["tools"])
    assert "RESULT-writer" in model.of("caller")[-1].conversation
    assert project.status()["status"] == "completed"
