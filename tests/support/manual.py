"""Finds the manual's examples, and follows a page in a scratch workspace as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from support.examples import use_scripted_model
from support.model import mark
from support.project import Outcome

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(
    r"^(?:`(?P<path>[\w./-]+)`:\n\n)?"
    r"(?P<indent> *)(?P<ticks>`{3,})(?P<kind>\w*)\n(?P<text>.*?)^(?P=indent)(?P=ticks)$"
    r"(?:\n\n```text\n(?P<output>.*?)^```$)?",  # a block straight after a command is what it prints
    re.M | re.S,
)
STEP = re.compile(r"^ *\d+[.?!]+ \[\[", re.M)
SHELLS = ("sh", "bash", "shell", "zsh")


@dataclass(frozen=True)
class Example:
    """A flow, or one shell command."""

    page: str
    start: int  # of its code block in the page
    block: str
    text: str
    is_flow: bool = False
    output: str = ""  # what the page says that it prints


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@cache
def examples(page):
    found = []
    for fence in FENCE.finditer(read(page)):
        block, where = fence["text"], (page, fence.start(), fence["text"])
        if fence["kind"] == "console":
            shown = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M)
            found += [Example(*where, command, output=output) for command, output in shown]
        elif fence["kind"] in SHELLS:
            *lines, last = re.findall(r"^ *([^#\s].*)", block.replace("\\\n", " "), re.M)
            found += [Example(*where, line) for line in lines]
            found.append(Example(*where, last, output=fence["output"] or ""))
        elif fence["kind"] != "text" and STEP.search(block):
            found.append(Example(*where, block, is_flow=True))
    return found


def covered(page, *words):
    """The examples in those code blocks of a page that hold any of the words, or else in all of them."""
    return [each for each in examples(page) if not words or any(word in each.block for word in words)]


def quotes(printed, quoted):
    """`...` at the end of a line stands for whatever the page leaves out."""
    return re.search(".*".join(re.escape(part.rstrip("\n")) for part in quoted.split("...\n")), printed, re.S)


class Reader:
    """Runs a page's examples one by one. `left` holds those that the test has not asked for yet."""

    def __init__(self, project, page, left):
        self.project, self.page, self.left = project, page, list(left)
        self._files = [fence for fence in FENCE.finditer(read(page)) if fence["path"]]
        self._swaps = {}
        project.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{project.env['PATH']}"

    def swap(self, shown, actual):
        """Puts something of the test's own, such as a server, in place of the page's placeholder."""
        assert shown in read(self.page), f"{self.page} no longer says {shown}"
        self._swaps[shown] = str(actual)

    def flow(self, words="", name="main"):
        """Saves the next flow that holds the words, with a plain agent for each step."""
        self.project.flow(self._swapped(self._take(words, is_flow=True).text), name)

    def run(self, words="", *options, code=0):
        self.flow(words)
        return self.project.run(None, *options, code=code)

    def sh(self, words, code=0, typed=None):
        """Runs the next command that holds the words. It must exit and print as the page says."""
        example = self._take(words)
        outcome = self.execute(self._swapped(example.text), typed)
        stated = re.search(r"#.*exits with (\d+)", example.text)
        assert outcome.code == (int(stated[1]) if stated else code), f"{example.text}\n{outcome}"
        assert quotes(outcome.err + outcome.out, example.output), f"not as the page quotes:\n{outcome}"
        return outcome

    def arguments(self, words):
        """What follows the subcommand in the next command, for one that the test must keep running."""
        return shlex.split(self._swapped(self._take(words).text), comments=True)[2:]

    def _take(self, words, is_flow=False):
        found = [each for each in self.left if words in each.text and each.is_flow == is_flow]
        assert found, f"{self.page} has no further example with {words!r}"
        self.left.remove(found[0])
        self.save_files(before=found[0].start)
        return found[0]

    def save_files(self, before=sys.maxsize):
        """Saves the blocks that follow a line such as "`flows/a.md`:", up to that point of the page."""
        while self._files and self._files[0].start() < before:
            fence = self._files.pop(0)
            path, text = fence["path"], self._swapped(fence["text"])
            if path.startswith("flows/"):
                self.left = [each for each in self.left if each.start != fence.start()]
            agent = re.fullmatch(r"agents/(.+)/agent\.md", path)
            self.project.write(path, text + mark(agent[1]) if agent else text)

    def _swapped(self, text):
        for shown, actual in self._swaps.items():
            text = text.replace(shown, actual)
        return text

    def execute(self, line, typed=None):
        project, (program, *arguments) = self.project, shlex.split(line, comments=True)
        if program == "cd":
            project.root /= arguments[0]
            use_scripted_model(project)
            return Outcome(0, "", "")
        if setting := re.fullmatch(r"(?:export )?(\w+)=(\$\(.*\)|\S+)", line):
            outcome = self._shell(f'{line}\nprintf %s "${setting[1]}"')
            project.env[setting[1]] = outcome.out
            return outcome
        if program == "foldrun" and not re.search(r"[$|<>&;~]", line.partition(" #")[0]):
            return project.cli(
                *arguments, input=typed
            )  # a fork, which costs far less than a shell's new interpreter
        return self._shell(line)

    def _shell(self, script):
        ended = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            cwd=self.project.root,
            env=self.project.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        return Outcome(ended.returncode, ended.stdout, ended.stderr)
