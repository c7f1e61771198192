"""The pages on many items: pipelines, tables, documents, recurring jobs, reuse and batches."""

import pytest
from manual.stand_ins import asked_about, naming, needs_jq, read_invoices, sender, workbook
from xlsxwriter import Workbook

from support.batches import BatchModel

manual = pytest.mark.manual


@pytest.fixture
def model():
    with BatchModel() as server:
        yield server


@needs_jq
@manual("docs/items.md", "outputs/invoices.xlsx")
def test_a_pipeline(page, project, model):
    read_invoices(project, model)
    page.run(code=3)
    project.drive("approve", "last")
    rows = workbook(project, "outputs/invoices.xlsx")
    assert [(row["supplier"], row["status"]) for row in rows] == [("Acme", "skipped"), ("Bolt", "completed")]
    assert asked_about(model, "writer", "Acme", "Bolt") == ["Acme Bolt"]


@manual("docs/items.md", "skip-if: SKIP")
def test_leaving_an_item_out(page, project, model, leads):
    sent = sender(project, "send")
    model.on("sifter", lambda request: "SKIP" if "Bolt" in request.conversation else "Yes.")
    model.on("drafter", naming("Acme", "Bolt"))
    page.run(code=3)
    project.drive("approve", "last")
    assert sent() == ["about Acme"]


@manual("docs/items.md", "fold: 20")
def test_folding(page, project, model):
    project.write("storage/sources.csv", "title\n" + "".join(f"Source {n}\n" for n in range(22)))
    page.run()
    assert sorted(request.text.count("RESULT-searcher") for request in model.of("writer")) == [0, 11, 11]


@manual("docs/tables.md")
def test_tables(page, project, model):
    project.write("storage/people.csv", "Ana,ana@example.com\n")
    project.write("storage/leads.csv", "company\n北京商店\n".encode("gbk"))
    with Workbook(project.root / "storage/leads.xlsx") as book:
        book.add_worksheet("April").write_column(0, 0, ["company", "Acme"])
        book.add_worksheet("May").write_column(0, 0, ["company", "Bolt"])
    page.run("#May")
    page.run("columns:")
    page.run("encoding:")
    assert asked_about(model, "scorer", "Acme", "Bolt", "北京商店") == ["Bolt", "北京商店"]
    assert asked_about(model, "writer", "email", "ana@example.com") == ["email ana@example.com"]


@manual("docs/documents.md")
def test_documents(page, project, model):
    read_invoices(project, model)
    page.run("each: files")
    assert asked_about(model, "reader", "Acme 34", "Bolt 14300") == ["Acme 34", "Bolt 14300"]
    project.write("storage/contract.txt", "Cord 50, due in May")
    page.run("attach:", "--input", "contract=storage/contract.txt")
    assert "due in May" in model.requests[-1].conversation


@manual("docs/recurring.md")
def test_recurring_jobs(page, project, model, leads):
    def scored():
        model.requests.clear()
        if project.cli("run", "leads", "--fresh").code == 3:
            project.drive("approve", "last")
        return asked_about(model, "scorer", "Acme", "Bolt", "Cord")

    sent = sender(project, "post")
    page.flow("each: new", "leads")
    page.sh("--mark-seen")
    assert not model.requests
    project.write("storage/leads.csv", "company\nAcme Ltd\nBolt\nCord\n")
    assert scored() == ["Cord"] and sent() == ["RESULT-writer"]
    assert "Cord" in project.read("outputs/scores.csv")
    page.sh("--item", typed="y\n")
    assert scored() == ["Acme"]
    page.sh("forget leads", typed="y\n")
    assert scored() == ["Acme", "Bolt", "Cord"]


@manual("docs/reuse.md")
def test_reuse(page, project, model, leads):
    page.run("reuse: 30d")
    model.requests.clear()
    project.write("storage/leads.csv", "company\nAcme Ltd\nBolt\nCord\n")
    project.run()
    assert asked_about(model, "scorer", "Acme", "Bolt", "Cord") == ["Cord"]
    assert len(model.of("drafter")) == 3


@manual("docs/batches.md")
def test_batches(page, project, model, leads):
    page.flow("batch: true", "leads")
    model.ends = False
    page.sh("run leads")
    assert model.sizes == [1] and not model.batched  # each step's first call goes directly
    model.ends = True
    page.sh("resume last", code=3)
    assert model.sizes == [1, 1]
    page.sh("--wait")
    assert [request.agent for request in model.batched] == ["scorer", "drafter"]
    assert project.status()["status"] == "completed"
