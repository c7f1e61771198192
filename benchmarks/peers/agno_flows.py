"""The workloads on Agno, which here neither streams nor saves anything."""

import asyncio
import sys
from pathlib import Path

from agno.agent import Agent
from agno.models.openai.like import OpenAILike


def read(file_path: str) -> str:
    """Read a file."""
    return Path(file_path).read_text()


async def main(kind, size, url):
    editor = Agent(
        model=OpenAILike(id="bench", base_url=url, api_key="none"),
        instructions="You are a careful editor. Improve the text you are given.",
        tools=[read] if kind == "tools" else None,
        telemetry=False,
    )
    slots = asyncio.Semaphore(100)

    async def ask(prompt):
        async with slots:
            return (await editor.arun(prompt)).content

    text = await ask("Plan.")
    if kind == "chain":
        for _ in range(size - 1):
            text = await ask(f"{text}\nImprove the note.")
    elif kind == "fan-out":
        parts = await asyncio.gather(*(ask(f"{text}\nDo part {part}.") for part in range(size)))
        text = await ask("\n".join([*parts, "Merge the parts."]))
    print(text)


asyncio.run(main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
