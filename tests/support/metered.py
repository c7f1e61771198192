"""A job whose model bills by the length of prompts and replies, so that an estimate can be held to a bill."""

import re

from support.model import Reply

ROWS = "each: rows of storage/t.csv"


def metered(answer):
    """A script for `model.on`. `answer` is a text, or a function of the item's id."""

    def reply(request):
        found = re.search(r'"id":"(\d+)"', request.conversation)
        text = answer(int(found[1]) if found else 0) if callable(answer) else answer
        return Reply(text, usage=(len(request.text) // 4, len(text) // 4))

    return reply


def tickets(project, ids, length=lambda number: 20 + 5 * number):
    """Sorted by length, so the first rows are the cheapest."""
    project.write("storage/t.csv", "id,text\n" + "".join(f"{n},{'x' * length(n)}\n" for n in ids))


def flow(text):
    return text.replace("|", "\n") + "\n"
