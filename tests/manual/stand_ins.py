"""What the manual's examples take for granted: files, replies, tools and a repository."""

import json
import re
import shutil
import socket

import pytest
from python_calamine import CalamineWorkbook

needs_jq = pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")


def read_invoices(project, model):
    """A small and a large invoice, and a reader that gets them right."""

    def read(request):
        supplier, total = re.search(r"(Acme|Bolt|Cord) (\d+)", request.conversation).groups()
        return json.dumps({"supplier": supplier, "date": "2027-05-03", "total": int(total)})

    project.write("storage/invoices/a.txt", "Acme 34")
    project.write("storage/invoices/b.txt", "Bolt 14300")
    model.on("reader", read)


def workbook(project, path):
    header, *rows = (
        CalamineWorkbook.from_path(project.root / path)
        .get_sheet_by_index(0, load_merged_cells=False)
        .to_python()
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def sender(project, name):
    """An outward tool. Gives a function that lists what it has sent."""
    code = """
        import json, sys
        with open("storage/sent.txt", "a") as sent:
            print(json.load(sys.stdin)["previous"][-1]["result"], file=sent)
        print("sent")
    """
    project.script(name, code, "outward: true")
    sent = project.write("storage/sent.txt", "")
    return lambda: sorted(sent.read_text().splitlines())


def naming(*names):
    """A reply that says which of the names its request held."""
    return lambda request: "about " + " ".join(name for name in names if name in request.conversation)


def asked_about(model, agent, *names):
    """For each of the agent's requests, which of the names it held."""
    return sorted(" ".join(name for name in names if name in each.conversation) for each in model.of(agent))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
