"""One journaled call of a model. Turns, consults and judges all come through here."""

from msgspec.structs import replace

from foldrun.agent.context import Failed, Seat
from foldrun.journal.stored import Answered
from foldrun.messages import ModelRequest, Reply, User
from foldrun.providers.errors import ProviderError
from foldrun.workspace.plan import ModelChoice

UNUSABLE = {
    "truncated": "the reply hit the model's token limit before it was finished; ask for less, or raise the "
    "limit under the provider's `params:`",
    "refused": "the model refused to answer",
}


async def call_model(seat: Seat, key: str, choice: ModelChoice, request: ModelRequest) -> Answered | Failed:
    """The reply to `request`, whose model and effort are filled in here."""
    if (recorded := seat.log.get(key, Answered)) is not None:
        return recorded
    candidate = seat.run.models.resolve(choice)
    request = replace(request, model=candidate.model, effort=candidate.effort)

    def on_retry(reason: str, delay: float) -> None:
        seat.tell("retry", f"{reason}; asking again in {delay:.1f} s")

    try:
        reply = await candidate.endpoint.complete(request, on_retry)
    except ProviderError as error:
        return Failed(str(error), "paused")
    answered = Answered(reply, candidate.model, candidate.endpoint.cost(candidate.model, reply.usage))
    seat.count(answered)
    seat.run.log.charge(reply.usage, answered.cost)
    await seat.log.commit(key, "reply", answered)
    return answered


async def ask_once(seat: Seat, key: str, choice: ModelChoice, system: str, question: str) -> str | Failed:
    """One toolless call outside the step's own conversation, charged to the step."""
    mask = seat.run.secrets.mask
    request = ModelRequest(model="", system=mask(system), messages=[User(mask(question))])
    answered = await call_model(seat, key, choice, request)
    if isinstance(answered, Failed):
        return answered
    return why_unusable(answered.reply) or answered.reply.message.text


def why_unusable(reply: Reply) -> Failed | None:
    if reply.stop in UNUSABLE:
        return Failed(UNUSABLE[reply.stop])
    if reply.stop != "paused" and not reply.message.calls and not reply.message.text.strip():
        return Failed("the model's reply was empty")
    return None
