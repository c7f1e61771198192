from html.parser import HTMLParser

import pytest

from foldrun.console import exact, formatted
from foldrun.console.graph import columns_of
from foldrun.journal.records import StepRecord
from foldrun.runs.read import FullRecord
from foldrun.runs.status import StatusTree
from foldrun.workspace.resolving import load_plan

HOSTILE = """<script>alert(1)</script></pre><img src=x onerror=alert(1)>

[a](javascript:alert(1)) [b](/runs) [c](//example.com) ![d](https://example.com/d.png)
[e](https://example.com/"onclick="alert(1) "x\\" onfocus=\\"y")

| left | right |
|:--|--:|
| <b onclick=x> | 2 |
"""


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes


def test_the_saved_page_is_whole_and_inert(project, model):
    model.on("writer", HOSTILE)
    project.run("1. [[writer]] — <script>x</script>\n2! [[editor]]\n", "--task", HOSTILE, code=3)
    assert project.cli("status", "--html", "report/run.html").code == 0
    page = project.read("report/run.html")
    found = Elements(page)
    assert not found.tags & {"script", "img", "link", "form", "button", "iframe"}
    assert [name for name, _ in found.attributes if name.startswith("on") or name in ("src", "style")] == []
    assert all(value.startswith(("#", "https://")) for name, value in found.attributes if name == "href")
    for text in ("editor needs approval", "HOUSE-RULES", "m-default", "$0.0045", "&lt;script&gt;alert(1)"):
        assert text in page
    refused = project.cli("status", "--html", "AGENTS.md/run.html")
    assert refused.code == 2
    assert "cannot write" in refused.err


def test_the_exact_text_shows_what_rendering_hides():
    text = "Pay ten.\n\n[//]: # (and a thousand more)\n\u202e\U000e0041"
    assert "thousand" not in formatted(text)
    assert exact(text).endswith("(and a thousand more)\n<mark>U+202E</mark><mark>U+E0041</mark>")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ({}, "pending"),
        ({"writer": "failed", "writer@2": "completed"}, "completed"),
        ({"writer": "failed", "writer+rescuer": "running"}, "running"),
        ({"writer#1": "failed", "writer#2": "completed"}, "failed"),
        ({"writer#1": "failed", "writer#1+rescuer": "completed"}, "completed"),
    ],
)
def test_a_box_shows_its_steps_latest_state(project, steps, expected):
    project.flow("1. [[writer]]\n", "inner")
    project.flow("1. [[flow:inner]]\n2. [[writer]]\n")
    records = [StepRecord(key=f"flow:inner/{k}", agent="writer", group=1, status=s) for k, s in steps.items()]
    tree = StatusTree(FullRecord(id="x", flow="main", status="running", steps=records))
    nested, after = (c.boxes[0] for c in columns_of(load_plan(project.root, "main")[0].flow, tree))
    shown = [box.standing.status for box in (nested, nested.inner[0].boxes[0], after)]
    assert shown == [expected, expected, "pending"]
