"""Every page passes axe-core and fits the screen, in light and dark, on a desktop and a phone."""

from pathlib import Path

import pytest

from foldrun import console
from support.browser import serious_faults, sign_in
from support.model import Reply

pytestmark = pytest.mark.outside

FLOW = """
    ---
    schedule: '@yearly'
    inputs:
      topic: {type: string, default: rain}
    ---
    1. [[lister]]
    2. [[writer]]
       each: lines
       tolerate: 1
    3! [[editor]]
       each: results
"""


@pytest.fixture
def pages(project, model, sign_in_link):
    """By template, the addresses that show it."""
    model.on("lister", "APPLE\nPEAR\nPLUM")
    model.on("writer", lambda asked: Reply("no", status=400) if "PEAR" in asked.conversation else "fine")
    run = project.run(FLOW, code=3).record["id"]
    project.cli("status", "--html", "run.html")
    project.flow("1. [[ghost]]\n", "broken")
    project.write("evals/e.md", "---\nagent: lister\n---\n## fruit\nexpect:\n- contains: FIG\n")
    project.cli("eval", "--html", "eval.html")
    base = sign_in_link.partition("/sign-in")[0]
    steps = f"{base}/console/runs/{run}/steps"
    project.cli("token", "create", "ana", "--scope", "read")
    return {
        "sign_in": [project.cli("token", "link", "ana").out.strip()],
        "problem": [f"{base}/nowhere"],
        "runs": [f"{base}/"],
        "flows": [f"{base}/console/flows"],
        "flow": [f"{base}/console/flows/main"],
        "waiting": [f"{base}/console/waiting"],
        "run": [f"{base}/console/runs/{run}", (project.root / "run.html").as_uri()],
        "step_page": [f"{steps}/each:writer", f"{steps}/lister"],
        "eval": [(project.root / "eval.html").as_uri()],
    }


def test_every_page_is_accessible_and_fits(pages, sign_in_link, page):
    templates = (Path(console.__file__).parent / "templates").iterdir()
    assert set(pages) == {each.stem for each in templates if "{% extends" in each.read_text()}
    sign_in(page, sign_in_link)
    for template, addresses in pages.items():
        for address in addresses:
            page.goto(address)
            assert (page.title() == "Not found · foldrun") == (template == "problem")
            # Colours do not depend on the width, so two looks cover both schemes and both sizes.
            for scheme, width in (("light", 1280), ("dark", 375)):
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 800})
                assert serious_faults(page) == [], (address, scheme)
                assert page.evaluate("document.documentElement.scrollWidth") <= width, address
