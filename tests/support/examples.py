"""Copies an example into a test's workspace, with the scripted model as its provider."""

import shutil
from pathlib import Path

from support.model import mark

EXAMPLES = Path(__file__).parents[2] / "examples"


def install(project, name):
    shutil.copytree(EXAMPLES / name, project.root, dirs_exist_ok=True)
    use_scripted_model(project)


def use_scripted_model(project):
    settings = project.read("AGENTS.md").replace("provider: auto\n", "")
    _, front, body = settings.split("---\n")
    project.provider(front=front, body=body)
    for agent in project.root.glob("agents/*/agent.md"):
        agent.write_text(agent.read_text(encoding="utf-8") + mark(agent.parent.name), encoding="utf-8")
