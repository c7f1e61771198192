"""foldrun run team.py --input question="Should we open on Sundays?" """

import asyncio
from dataclasses import dataclass

from foldrun import Agent, Context, program

LEAD = Agent("lead", "You split questions into parts, and weigh what your team finds.", description="decide")
ANALYST = Agent("analyst", "You answer one narrow question briefly.", description="find out", model="fast")
LARGEST_TEAM = 5


@dataclass
class Plan:
    questions: list[str]


@program
async def team(ctx: Context, question: str) -> str:
    """A lead decides how many analysts it needs, and hears back from each."""
    lead = await ctx.spawn(LEAD)
    plan = await lead.ask(f"What must we find out to answer this? {question}", output=Plan)
    parts = plan.questions[:LARGEST_TEAM]
    analysts = [await ctx.spawn(ANALYST, parent=lead) for _ in parts]
    findings = await asyncio.gather(*(each.ask(part) for each, part in zip(analysts, parts, strict=True)))
    for analyst, finding in zip(analysts, findings, strict=True):
        lead.send(finding, sender=analyst)
    answer = await lead.ask("Give your answer.")
    (ctx.outputs / "answer.md").write_text(answer, encoding="utf-8")
    return answer
