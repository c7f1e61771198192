"""A scratch workspace in which the real `foldrun` command runs against the scripted model."""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from textwrap import dedent

import yaml

from support import forks
from support.model import INPUT_TOKENS, OUTPUT_TOKENS, mark

KEY = "test-key-5f1c9a7e3b"
MODELS = {"fast": "m-fast", "default": "m-default", "max": "m-max"}
PRICE = {"input": 3, "output": 15}
DOLLARS_PER_CALL = (INPUT_TOKENS * PRICE["input"] + OUTPUT_TOKENS * PRICE["output"]) / 1e6
STEP_AGENT = re.compile(r"^[ \t]*\d+[.)?!]+ *\[\[([\w-]+)\]\]", re.MULTILINE)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def __str__(self):
        return f"exit {self.code}\n--- stdout\n{self.out[-2000:]}\n--- stderr\n{self.err[-2000:]}"

    @property
    def record(self):
        assert self.out.lstrip().startswith(("{", "[")), f"expected JSON: {self}"
        return json.loads(self.out)

    def steps(self, agent):
        return [step for step in self.record["steps"] if step["agent"] == agent]

    def step(self, agent):
        """The agent's last entry in the record."""
        return self.steps(agent)[-1]


class Project:
    def __init__(self, folder, model):
        self.root, self.home, self.model = folder / "project", folder / "home", model
        self.home.mkdir()
        self.env = forks.BARE_ENV | {"PATH": os.environ["PATH"], "HOME": str(self.home), "TEST_KEY": KEY}
        self.fork = True  # False gives each command a new interpreter
        self._processes = []
        self.provider()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            with process:
                process.kill()

    def write(self, path, content):
        """Text is dedented and loses a leading newline; bytes are written as they are."""
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else tidy(content).encode())
        return file

    def read(self, path):
        return (self.root / path).read_text(encoding="utf-8")

    def provider(self, wire="openai", front="", body="HOUSE-RULES", **settings):
        """Write AGENTS.md. `settings` go into the provider block, `front` beside it."""
        block = {
            "base_url": f"{self.model.url}/v1",
            "format": wire,
            "token": "${TEST_KEY}",
            "models": MODELS,
            "prices": {name: dict(PRICE) for name in MODELS.values()},
        }
        block = {key: value for key, value in (block | settings).items() if value is not None}
        self.write("AGENTS.md", document(yaml.safe_dump({"provider": block}) + tidy(front), body))

    def agent(self, name, front="", body=""):
        front = tidy(front)
        if not re.search(r"^description:", front, re.MULTILINE):
            front = f"description: Plays {name}.\n{front}"
        return self.write(f"agents/{name}/agent.md", document(front, f"{mark(name)}\n{tidy(body)}"))

    def flow(self, text, name="main"):
        """Also writes a plain agent for each step that lacks one, unless its name starts with `ghost`."""
        for agent in STEP_AGENT.findall(text):
            if not agent.startswith("ghost") and not (self.root / "agents" / agent).exists():
                self.agent(agent)
        return self.write(f"flows/{name}.md", text)

    def script(self, name, code, front=""):
        """A Python script tool."""
        self.write(f"tools/{name}/run.py", code)
        front = f"description: Runs {name}.\nrun: run.py\n{tidy(front)}"
        return self.write(f"tools/{name}/tool.md", document(front, ""))

    def start(self, *args, cwd=None, stdin=subprocess.DEVNULL, fork=True):
        process = forks.start(
            [str(word) for word in args],
            turn=len(self._processes),
            fork=fork and self.fork,
            cwd=cwd or self.root,
            env=self.env,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        self._processes.append(process)
        return process

    def finish(self, process, input=None, seconds=40):
        out, err = process.communicate(input, timeout=seconds)
        outcome = Outcome(process.returncode, out, err)
        assert "Traceback (most recent call last)" not in err, str(outcome)
        return outcome

    def cli(self, *args, input=None, cwd=None):
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        # A live run commits some records a few milliseconds late, and a fork is quick enough to miss them.
        alone = all(process.poll() is not None for process in self._processes)
        return self.finish(self.start(*args, cwd=cwd, stdin=stdin, fork=alone), input)

    def drive(self, *args, code=0):
        """Run a command with `--json` and require its exit code."""
        outcome = self.cli(*args, "--json")
        assert outcome.code == code, str(outcome)
        return outcome

    def run(self, flow=None, *args, code=0):
        """Run the flow `main`, writing it first if its text is given."""
        if flow is not None:
            self.flow(flow)
        return self.drive("run", "main", *args, code=code)

    def status(self, run="last"):
        return self.cli("status", run, "--json").record


def tidy(text):
    return dedent(text).removeprefix("\n")


def document(front, body):
    return f"---\n{front.strip()}\n---\n{body}\n"
