"""foldrun run review.py --input topic=rain"""

from foldrun import Context, program


@program
async def review(ctx: Context, topic: str, rounds: int = 2) -> str:
    """Draft a note and ask before shipping it."""
    writer = await ctx.spawn("writer")
    draft = await writer.ask(f"Write about {topic}.")
    for _ in range(rounds):
        critic = await writer.fork(name="critic")
        notes = await critic.ask("Find the weakest claim.")
        if await ctx.ask_user("Ship it?", key="ship", context=notes) == "yes":
            break
        draft = await writer.ask(f"Revise: {notes}")
    return draft
