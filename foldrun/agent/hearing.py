"""What an agent is told between its turns."""

from itertools import count

from foldrun.agent.context import Seat
from foldrun.agent.inbox import framed
from foldrun.journal.stored import Heard


async def hear(seat: Seat, key: str, *, listening: bool) -> list[str]:
    """The texts heard at `key` before a resume and, if the agent is `listening`, any that have come since."""
    texts = []
    for index in count():
        if (heard := seat.log.recall(f"{key}{index}", "heard", Heard)) is None:
            break
        take(seat, heard.ids)
        texts.append(heard.text)
    if listening and not seat.run.log.replaying and (fresh := waiting_for(seat)):
        take(seat, fresh.ids)
        # On disk before the request goes, so that a crash can neither lose it nor repeat it.
        await seat.log.commit(f"{key}{index}", "heard", fresh)
        texts.append(fresh.text)
    return texts


def waiting_for(seat: Seat) -> Heard | None:
    messages = [entry.message for entry in seat.run.inbox.unheard(seat.row.record, seat.heard)]
    if not messages:
        return None
    return Heard(
        seat.run.secrets.mask("\n\n".join(map(framed, messages))), [message.id for message in messages]
    )


def take(seat: Seat, ids: list[str]) -> None:
    run, record = seat.run, seat.row.record
    for entry in run.inbox.unheard(record, seat.heard):
        if entry.message.id in ids:
            run.inbox.mark_heard(entry, record, (other.row.record for other in run.seats.values()))
    seat.heard.update(ids)
