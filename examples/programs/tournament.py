"""foldrun run tournament.py --input brief="a slogan for a bicycle shop" --input entries=8"""

import asyncio

from foldrun import Choice, Context, program


@program
async def tournament(ctx: Context, brief: str, entries: int = 4) -> str:
    """Have several writers try, and knock their entries out in pairs."""

    async def enter(number: int) -> str:
        writer = await ctx.spawn("writer", parent=field)
        return await writer.ask(f"Write {brief}. You are entrant {number}, so take your own angle.")

    async def winner(pair: list[str]) -> str:
        if len(pair) == 1:
            return pair[0]
        state = {"brief": brief, "a": pair[0], "b": pair[1]}
        answers = await ctx.decide(state, better=Choice("Which meets the brief better?", ["a", "b"]))
        return state[str(answers["better"].value)]

    field = ctx.group("entrants")
    left = await asyncio.gather(*(enter(number + 1) for number in range(entries)))
    while len(left) > 1:
        left = await asyncio.gather(*(winner(left[at : at + 2]) for at in range(0, len(left), 2)))
    return left[0]
