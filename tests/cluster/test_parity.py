import json
import re

import pytest
from cluster.rig import sender

from support.model import Model, Reply, call
from support.project import Project

pytestmark = pytest.mark.cluster

FLOW = """
    1. [[optimist]] — argue for
    1. [[skeptic]] — argue against
    1? [[flaky]]
    2. [[classifier]]
       stop-if: SPAM
    3. [[debugger]]
       case: BUG
    3. [[helper]]
       case: QUESTION
    3. [[triager]]
       else: true
    3. [[pager]]
       when: URGENT
    4. [[writer]]
    5. [[editor]]
       loop: 2
       until: APPROVED
    6. [[lister]]
    7. [[analyst]]
       each: lines
    8. [[scorer]]
       each: rows of storage/rows.csv
       tolerate: 1
    9. [[extractor]]
       schema: {"type": "object", "required": ["leads"]}
    10. [[flow:review]]
       each: items
    11. [[quoter]]
       verify: contains: $34
       retry: 1
    12. [[junior]]
       verify: contains: SIGNED
       on-fail: senior
    13. [[lead]]
       delegate: enricher, emailer
    14. [[asker]]
    15. [[lawyer]]
       continue: asker
    16. [[tool:relay]]
    17. [[mailer]]
    18! [[tool:post]]
    19. [[sifter]]
       context: previous
       each: rows of storage/rows.csv
       skip-if: SKIP
    20. [[drafter]]
       each: results
       when: run: grep -qv ROW-4
       save: storage/drafts.csv
    21. [[closer]]
       fold: 2
    22. [[tidier]]
       always: true
"""
SEND = "import sys\nsys.stdin.read()\nopen({ledger!r}, 'a').write('{name}\\n')\nprint('sent')\n"


def scorer(request):
    row = re.search(r"ROW-\d", request.conversation)[0]
    return Reply(status=400) if row == "ROW-2" else f"scored {row}"


def echo(pattern):
    return lambda request: f"{request.agent} saw {re.findall(pattern, request.conversation)}"


def prepare(project, model):
    project.write("storage/rows.csv", "name\n" + "".join(f"ROW-{n}\n" for n in range(5)))
    for name in ("senior", "enricher", "emailer", "expert"):
        project.agent(name)
    project.agent("asker", "agents: [expert]")
    project.agent("mailer", "tools: [mail]")
    project.script("relay", "import json, sys\nprint(json.load(sys.stdin)['previous'][0]['result'])\n")
    for name in ("mail", "post"):
        project.script(name, SEND.format(ledger=str(project.home / "sent"), name=name), "outward: true")
    project.flow("1. [[checker]]\n2. [[signer]]\n", "review")
    project.flow(FLOW)
    model.on("flaky", Reply(status=400))
    model.on("classifier", "BUG: it crashes\nURGENT")
    model.on("writer", "first draft", "second draft")
    model.on("editor", "Too long.", "APPROVED")
    model.on("lister", "- PART-1\n- PART-2\n- PART-3")
    model.on("analyst", echo(r"PART-\d"))
    model.on("scorer", scorer)
    model.on("extractor", '{"wrong": 1}', '{"leads": ["LEAD-1", "LEAD-2"]}')
    model.on("checker", echo(r"LEAD-\d"))
    model.on(
        "sifter", lambda request: "SKIP" if "ROW-1" in request.conversation else echo(r"ROW-\d")(request)
    )
    model.on("quoter", "It is free.", "It is $34.")
    model.on("senior", "SIGNED")
    model.on("lead", "enricher: look it up")
    model.on("asker", call("consult_expert", question="Why?"), "Because.")
    model.on("mailer", call("mail"), "Mailed.")


def timeless(record, project):
    text = json.dumps(record).replace(str(project.root.parent), "ROOT").replace(record["id"], "RUN")

    def kept(entry):
        return {
            key: round(value, 9) if isinstance(value, float) else value
            for key, value in entry.items()
            if not key.endswith("_at") and key not in ("id", "gate", "at", "seconds")
        }

    return json.loads(text.replace(project.model.url.removeprefix("http://"), "MODEL"), object_hook=kept)


def whole_run(project, model):
    parked = project.run(code=3).record
    done = project.drive("approve", "last").record
    address = model.url.removeprefix("http://")  # which a failed step's error names
    prompts = sorted((each.agent, each.conversation.replace(address, "MODEL")) for each in model.requests)
    return timeless(parked, project), timeless(done, project), prompts, (project.home / "sent").read_text()


def test_every_construct_gives_the_same_record_on_a_cluster(cluster, project, model, tmp_path_factory):
    with Model() as alone, Project(tmp_path_factory.mktemp("local"), alone) as local:
        prepare(local, alone)
        expected = whole_run(local, alone)
    prepare(project, model)
    cluster.workers("ab")
    parked, done, prompts, sent = whole_run(project, model)

    assert {sender(request) for request in model.requests} <= {"a", "b"}
    assert parked == expected[0]
    assert done == expected[1]
    assert prompts == expected[2]
    assert sent == expected[3] == "mail\npost\n"
    statuses = {step["key"]: step["status"] for step in done["steps"]}
    assert {key: status for key, status in statuses.items() if status != "completed"} == {
        "flaky": "failed",
        "helper": "skipped",
        "triager": "skipped",
        "scorer#3": "failed",
        "junior": "failed",
        "each:sifter#2": "skipped",
        "each:sifter#2/drafter": "skipped",
        "each:sifter#5": "skipped",
        "each:sifter#5/drafter": "skipped",
    }
    assert {"editor@2", "analyst#3", "junior+senior", "tool:post"} <= set(statuses)
    assert {"enricher", "expert", "signer"} <= set(model.order)


def test_a_fan_out_on_several_workers_makes_one_summary(cluster, project, model):
    project.write("storage/rows.csv", "n\n1\n2\n3\n4\n")
    project.flow(
        "1. [[reader]]\n2. [[scorer]]\n   each: rows of storage/rows.csv\n"
        "   continue: reader\n   compact: true\n"
    )
    cluster.workers("ab")
    project.run()
    assert len(model.requests) == 1 + 1 + 4  # the reader, the summary and the items
