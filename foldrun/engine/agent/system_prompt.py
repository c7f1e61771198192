"""The system prompt: the same bytes for every instance of a step, so that prompt caches hit."""

from collections.abc import Container, Sequence

from msgspec import Struct

from foldrun.engine.effects import Parts
from foldrun.workspace.plan import Agent, Colleague, Document

HEADINGS = {"skill": "Skills", "knowledge": "Knowledge", "memory": "Memory"}
OPEN_THEM = "Use open_document to read any of these that bears on your work."


class SystemPrompt(Struct, frozen=True):
    text: str
    # `text` without the parts that vary from run to run: the date and the index of memory/.
    steady: str
    parts: Parts
    memory: str = ""  # the index of memory/


def system_prompt(
    agent: Agent, documents: Sequence[Document], date: str | None, tools: Container[str]
) -> SystemPrompt:
    if agent.replaces_system_prompt:
        return SystemPrompt(agent.body, agent.body, {"instructions": agent.body})
    body = agent.body.strip()
    indexes = {
        heading: "\n".join(_index_line(document) for document in documents if document.kind == kind)
        for kind, heading in HEADINGS.items()
    }
    *fixed, memory = [lines and f"{heading}:\n{lines}" for heading, lines in indexes.items()]
    advice = OPEN_THEM if documents and "open_document" in tools else ""
    parts = {"instructions": body, "skills": indexes["Skills"], "knowledge": indexes["Knowledge"]}
    text = _joined(body, *fixed, memory, advice, _today(date))
    return SystemPrompt(text, _joined(body, *fixed), parts, indexes["Memory"])


def colleague_prompt(colleague: Colleague, date: str | None) -> SystemPrompt:
    body = colleague.body.strip()
    steady = _joined(body, "A colleague asks you one question. Answer it directly.")
    return SystemPrompt(_joined(steady, _today(date)), steady, {"instructions": body})


def _today(date: str | None) -> str:
    return f"Today is {date}." if date else ""


def _index_line(document: Document) -> str:
    name = document.name if document.kind == "skill" else f"{document.name} ({document.path})"
    return f"- {name}: {' '.join(document.description.split())}".removesuffix(": ")


def _joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))
