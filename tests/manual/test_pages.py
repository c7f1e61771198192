"""Every example in the manual has a test, and every link in it leads somewhere."""

import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
from manual.not_run import IN_CI, NOT_RUN

from support.manual import FENCE, PAGES, ROOT, covered, examples, read


def test_every_example_has_a_test_or_a_reason():
    modules = [import_module(f"manual.{file.stem}") for file in Path(__file__).parent.glob("test_*.py")]
    tests = [test for module in modules for name, test in vars(module).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ()) if mark.name == "manual"]
    checked = {example for mark in marks for example in covered(*mark.args)}
    unchecked = [
        f"{page}: {example.text}"
        for page in PAGES
        for example in examples(page)
        if example not in checked and not example.text.startswith(tuple(NOT_RUN.get(page, ())))
    ]
    assert not unchecked, "see 'Examples in the manual' in CONTRIBUTING.md:\n" + "\n".join(unchecked)


@pytest.mark.parametrize("name", NOT_RUN)
def test_the_reasons_for_not_running_a_command_still_hold(name):
    scripts = read(".ci/run") + read(".ci/installs")
    for start, reason in NOT_RUN[name].items():
        commands = [example.text for example in examples(name) if example.text.startswith(start)]
        assert commands, f"{name} no longer has {start}"
        assert reason != IN_CI or start in scripts
        for script in re.findall(r"benchmarks/\S+", " ".join(commands)):
            assert (ROOT / script).exists()


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", read(page)))


def anchors(file):
    headings = re.findall(r"^#+ (.+)", FENCE.sub("", file.read_text(encoding="utf-8")), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    def leads_somewhere(target, anchor):
        file = (ROOT / name).parent / target if target else ROOT / name
        return file.exists() and (not anchor or anchor in anchors(file))

    assert [link for link in links(name) if not leads_somewhere(*link)] == []


def test_the_index_lists_every_page():
    listed = {f"docs/{target}" for target, _ in links("docs/README.md")}
    assert set(PAGES) - listed == {"README.md", "docs/README.md"}


def test_the_architecture_page_names_real_files():
    named = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    missing = [path for path in named if not (ROOT / "foldrun" / path).exists()]
    assert missing == ["a1/t3/c0"]  # an effect's key


def test_the_architecture_page_has_the_layers_of_the_import_contract():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.partition("## Layers")[2].partition("\n## ")[0]
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    rows = re.findall(r"^\| (`[^|]+) \|", table, re.M)
    assert [re.findall(r"\w+", row) for row in rows] == [re.findall(r"\w+", layer) for layer in layers]
