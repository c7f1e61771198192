"""The workspace in both pictures: the README's flow and 40 invoices, with the tests' scripted model."""

import json
import re
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from support.model import Model, Reply  # noqa: E402
from support.project import Project  # noqa: E402

SUPPLIERS = ["Brindlemoor Coffee", "Ondreth Joinery", "Quillfeather Print", "Tarnwick Freight"]
LARGE = {2: 14_300, 7: 11_850}


def read_invoice(request):
    supplier, date, total = re.search(r"From (.+), on (\S+)\. To pay: (\d+)", request.conversation).groups()
    fields = {"supplier": supplier, "date": date, "total": int(total)}
    return Reply(json.dumps(fields), delay=0.5 + int(total) % 11 / 5)


@contextmanager
def workspace():
    with tempfile.TemporaryDirectory() as folder, Model() as model, Project(Path(folder), model) as project:
        project.root = project.root.rename(Path(folder) / "books")
        readme = (ROOT / "README.md").read_text(encoding="utf-8")
        project.flow(re.search(r"```markdown\n(.*?)```", readme, re.S)[1], "invoices")
        for number in range(1, 41):
            supplier, total = SUPPLIERS[number % 4], LARGE.get(number, 120 + number * 53)
            text = f"From {supplier}, on 2026-03-{number % 28 + 1:02}. To pay: {total}"
            project.write(f"storage/invoices/{number:02}.txt", text)
        model.on("reader", read_invoice)
        model.on("checker", Reply("Nothing is wrong with it.", delay=1))
        model.on("writer", Reply("March had 40 invoices. Two were large, and both are in order.", delay=1.5))
        yield project
