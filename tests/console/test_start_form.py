"""The start form, in a browser."""

import re
from contextlib import closing

import pytest

from foldrun.journal.store import Journal
from support.browser import serious_faults, sign_in

pytestmark = pytest.mark.outside
expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
RUN_PAGE = re.compile("/console/runs/")


@pytest.fixture
def open_form(project, sign_in_link, page):
    def open_form(inputs="{}", steps="1. [[writer]]\n"):
        project.flow(f"---\ninputs: {inputs}\n---\n{steps}")
        sign_in(page, sign_in_link)
        page.goto(f"{page.url}console/flows/main")
        return page.get_by_role("button", name="Run", exact=True)

    return open_form


def specs(project):
    with closing(Journal(project.root)) as journal:
        return [journal.spec(run.id) for run in journal.summaries()]


def test_the_run_gets_exactly_what_the_form_shows(project, page, open_form):
    run = open_form(
        "{order: integer, huge: integer, tone: {default: dry}, names: {type: array, default: [x]},"
        " notes: file, sizes: {type: array, items: {enum: [S, M, L]}, default: [S]},"
        ' intro: {default: "\\nHello"}}'
    )
    content = bytes(range(256)) * 2**14
    page.get_by_label("order").fill("1234567890123456789")
    page.get_by_label("huge").fill("9" * 30)
    page.get_by_label("tone").fill("")
    page.get_by_label("names").fill("Smith, Ann\nBob\n")
    page.get_by_label("notes").set_input_files(project.write("four.bin", content))
    page.get_by_label("S", exact=True).uncheck()
    page.get_by_label("L", exact=True).check()
    run.click()
    expect(page).to_have_url(RUN_PAGE)
    [spec] = specs(project)
    assert spec.inputs == {
        "order": 1234567890123456789,
        "huge": 10**30 - 1,
        "tone": "",
        "names": ["Smith, Ann", "Bob"],
        "notes": "inputs/notes",
        "sizes": ["L"],
        "intro": "\nHello",
    }
    assert [file.read_bytes() == content for file in project.root.glob(".foldrun/runs/*/inputs/*")] == [True]


def test_each_error_stands_by_its_field_and_nothing_typed_is_lost(project, page, open_form):
    run = open_form("{topic: string, words: {type: integer, default: 300}, notes: {type: file, default: ''}}")
    page.get_by_label("words").fill("")
    page.get_by_label("Task").fill("Keep this")
    run.click()
    expect(page.locator(".fault")).to_have_text(["Fill this in.", re.compile("whole number.*is 300"), ""])
    expect(page.get_by_label("topic")).to_be_focused()
    expect(page.get_by_label("topic")).to_have_attribute("aria-invalid", "true")
    assert serious_faults(page) == []
    page.get_by_label("notes").set_input_files(project.write("large.bin", bytes(10 * 2**20 + 1)))
    run.click()
    expect(page.locator("[data-input=notes] .fault")).to_have_text("The file may have 10 MB at most.")
    assert specs(project) == []
    page.get_by_label("notes").set_input_files(project.write("largest.bin", bytes(10 * 2**20)))
    page.get_by_label("topic").fill("rain")
    page.get_by_label("words").fill("5")
    page.get_by_label("words").press("Enter")
    expect(page).to_have_url(RUN_PAGE)
    assert [spec.task for spec in specs(project)] == ["Keep this"]


def test_a_click_after_a_lost_answer_or_before_the_next_page_starts_no_second_run(project, page, open_form):
    run = open_form()
    page.evaluate("""() => {
        const send = fetch;
        let isLost = true;
        window.fetch = async (address, options) => {
            const response = await send(address, options);
            if (options?.method !== "POST") return response;
            sessionStorage.posts = Number(sessionStorage.posts ?? 0) + 1;
            if (!isLost) return new Promise((resolve) => (window.answer = () => resolve(response)));
            isLost = false;
            throw new TypeError("lost");
        };
    }""")
    run.click()
    expect(page.locator(".start .feedback")).to_contain_text("did not answer")
    run.click()
    page.wait_for_function("() => window.answer")
    page.get_by_role("button", name="Starting").press("Enter")
    page.evaluate("answer()")
    expect(page).to_have_url(RUN_PAGE)
    assert (len(specs(project)), page.evaluate("sessionStorage.posts")) == (1, "2")


def test_the_options_reach_the_run(project, model, page, open_form):
    project.write("storage/rows.csv", "name\nann\nbob\ncyd\n")
    run = open_form(steps="1. [[worker]]\n   each: rows of storage/rows.csv\n   reuse: true\n")
    page.get_by_label("Sample").fill("0")
    run.click()
    expect(page.locator("#sample-error")).to_contain_text("from 1")
    page.get_by_label("Sample").fill("2")
    page.get_by_label("Fresh").check()
    run.click()
    expect(page.locator("#status")).to_have_text("completed")
    assert len(model.of("worker")) == 2
    page.wait_for_load_state()
    page.goto(re.sub("runs/.*", "flows/main", page.url))
    page.get_by_label("Test run").check()
    page.get_by_label("Batch").check()
    run.click()
    expect(page).to_have_url(RUN_PAGE)
    found = [(spec.test, spec.sample, spec.fresh, spec.batch) for spec in specs(project)]
    assert found == [(True, None, False, True), (True, 2, True, False)]


def test_the_form_follows_edits_and_keeps_what_was_typed(project, page, open_form):
    run = open_form("{topic: string, tone: {default: dry}}")
    page.get_by_label("topic").fill("rain")
    project.flow("---\ninputs: [unclosed\n---\n1. [[writer]]\n")
    expect(page.locator("#start")).to_contain_text("until its errors are mended")
    project.flow("---\ninputs: {words: integer, topic: string, tone: {default: warm}}\n---\n1. [[writer]]\n")
    expect(page.get_by_label("tone")).to_have_value("warm")
    page.keyboard.type("bow")
    page.get_by_label("words").fill("7")
    run.click()
    expect(page).to_have_url(RUN_PAGE)
    assert specs(project)[0].inputs == {"words": 7, "topic": "rainbow", "tone": "warm"}
