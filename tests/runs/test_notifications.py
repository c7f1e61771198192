"""`notify:`, through the real Apprise, to services on loopback."""

import asyncio
import json
import os
import pty
import re
import threading
from contextlib import closing

import pytest

from foldrun.check import check_workspace
from foldrun.diagnostics import UserError
from foldrun.drivers import run_service
from foldrun.journal.store import Journal
from foldrun.runs import control, notifications, read
from foldrun.runs.background import BackgroundRuns
from foldrun.runs.request import RunRequest
from foldrun.system import channels
from foldrun.triggers import refusals
from foldrun.triggers.scheduler import Scheduler
from foldrun.workspace.resolving.index import Workspace
from support.channel import Channel
from support.model import Reply
from support.project import KEY
from support.served import Served

GATED = "1. [[writer]] — write\n2! [[publisher]] — publish\n"
NOON = 1893499230  # 30 seconds past a minute


@pytest.fixture
def channel(project):
    with Channel() as server:
        project.write(".env", f"CHAT={server.url}\n")
        project.provider(front="notify:\n  to: ${CHAT}")
        yield server


class Desk:
    """Drives runs and triggers in this process."""

    def __init__(self, project, journal):
        self.project, self.root, self.journal = project, project.root, journal
        self.service = run_service(self.root, lambda _: None)
        self.start, self.scheduler = self.service.start, Scheduler(self, journal)

    def run(self, flow=None, **request):
        if flow:
            self.project.flow(flow)
        return read.summary(self.journal, asyncio.run(self.start(RunRequest(target="main", **request))))

    def resume(self, run):
        return read.summary(self.journal, asyncio.run(self.service.resume(run.id, RunRequest(target=""))))

    def approve(self, run, gate=None):
        control.decide(self.journal, run.id, "approve", "", "someone", gate)
        return read.summary(self.journal, asyncio.run(self.service.carry_on(run.id)))

    def at(self, *seconds):
        for second in seconds:
            asyncio.run(self.scheduler.poll(NOON + second))
            asyncio.run(notifications.send_pending(self.journal))


@pytest.fixture
def desk(project, channel, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    monkeypatch.setenv("HOME", str(project.home))
    with closing(Journal(project.root)) as journal:
        yield Desk(project, journal)


def test_each_event_is_told_once(desk, channel, model):
    model.on("publisher", Reply("THE-CAUSE", status=400), Reply("AGAIN", status=400), "done")
    run = desk.resume(desk.run(GATED))
    assert channel.texts == [
        f"Run {run.id} of main is waiting.\npublisher waits for approval\n"
        f"In the workspace: foldrun status {run.id}, then foldrun approve {run.id} --gate {run.waiting[0].id}"
    ]
    assert desk.resume(desk.resume(desk.approve(run))).status == "completed"
    assert [post["type"] for post in channel.posts] == ["warning", "failure", "failure"]
    assert "THE-CAUSE" in channel.texts[1] and "AGAIN" in channel.texts[2]


def test_a_flow_chooses_its_events_or_none(desk, channel):
    run = desk.resume(desk.approve(desk.run(f"---\nnotify: {{on: [completed]}}\n---\n{GATED}")))
    desk.run(f"---\nnotify: false\n---\n{GATED}")
    assert [text.splitlines()[0] for text in channel.texts] == [f"Run {run.id} of main completed."]


def test_the_gates_of_many_items_make_one_message(desk, channel, project):
    project.write("storage/rows.csv", "n\n" + "".join(f"{n}\n" for n in range(40)))
    project.flow("1! [[publisher]] — publish\n", "inner")
    run = desk.run("1. [[flow:inner]]\n   each: rows of storage/rows.csv\n")
    run = desk.approve(desk.approve(run, run.waiting[-1].id), run.waiting[0].id)
    assert len(run.waiting) == 38
    assert len(channel.texts) == 1 and "publisher waits for approval (40 times)" in channel.texts[0]


def test_a_later_gate_is_a_new_event_and_a_timer_is_none(desk, channel):
    run = desk.run("1! [[writer]]\n2. [[editor]]\n   ask: Which tone?\n3. [[publisher]]\n   wait: 1h\n")
    desk.approve(run)
    control.decide(desk.journal, run.id, "answer", "warm", "someone")
    assert [gate.kind for gate in desk.resume(run).waiting] == ["wait"]
    assert len(channel.texts) == 2 and "editor waits for an answer: Which tone?" in channel.texts[1]


def test_tests_samples_replays_and_evals_send_nothing(desk, channel, project, tmp_path):
    desk.run("---\nnotify: {on: [completed, failed]}\n---\n1. [[writer]]\n", record=tmp_path / "tape")
    for request in ({"test": True}, {"sample": 1}, {"replay": tmp_path / "tape"}):
        assert desk.run(**request).status == "completed"
    project.write(
        "evals/it.md", "---\nflow: main\n---\n## one\ntask: x\nexpect:\n  - contains: RESULT-writer\n"
    )
    project.drive("eval", "it")
    assert len(channel.texts) == 1


def test_a_program_tells_too(project, channel):
    project.write(
        "job.py",
        "from foldrun import program\n@program\nasync def main(ctx):\n    raise ValueError('THE-CAUSE')\n",
    )
    project.drive("run", "job.py:main", code=1)
    assert len(channel.texts) == 1 and "THE-CAUSE" in channel.texts[0]


def test_a_message_that_a_dead_process_left_is_sent_by_one_other(desk, channel, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(notifications, "send_pending", lambda *_: asyncio.sleep(0))
        left, stopped = desk.run(GATED), desk.run()
    control.stop(desk.journal, stopped.id)
    monkeypatch.setattr(notifications, "OWNER_GRACE_SECONDS", 0)

    async def two_servers():
        with closing(Journal(desk.root)) as other:
            await asyncio.gather(*map(notifications.send_pending, (desk.journal, other)))

    asyncio.run(two_servers())
    assert len(channel.texts) == 1 and left.id in channel.texts[0]


def test_a_channel_that_fails_is_a_note_and_the_others_are_told(desk, channel, project):
    with Channel() as dead:
        dead.status = 500
        to = f"['{dead.url}', 'nonesuch://x', '${{UNSET}}', '${{CHAT}}']"
        run = desk.run(f"---\nnotify:\n  to: {to}\n---\n{GATED}")
    assert (run.status, len(channel.texts)) == ("parked", 1)
    assert sorted(note.removeprefix("a notification was not sent to ") for note in run.notes) == [
        "${UNSET}: UNSET is not set",
        "channel 1: it answered with status 500",
        "channel 2: Apprise cannot read the URL",
    ]


@pytest.fixture
def no_delays(monkeypatch):
    monkeypatch.setattr(notifications, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(notifications, "OWNER_GRACE_SECONDS", -1)


def test_only_the_channel_that_was_busy_is_tried_again(desk, channel, project, no_delays):
    with Channel() as busy:
        busy.status = 503
        project.write(".env", f"CHAT={channel.url}, {busy.url}\n")
        run = desk.run(GATED)
        busy.status = 200
        desk.at(0, 1)
    assert (len(channel.texts), busy.texts) == (1, channel.texts * 2)
    assert desk.journal.summary(run.id).notes[-1] == "a notification was sent to ${CHAT} on a later try"


@pytest.mark.parametrize(("status", "posts"), [(429, 3), (403, 1), (504, 1)])
def test_tries_are_few_and_only_where_nothing_can_have_arrived(
    desk, channel, model, no_delays, status, posts
):
    channel.status = status
    model.on("writer", Reply("error=503", status=400))
    desk.run(GATED)
    desk.at(0, 1, 2, 3)
    assert len(channel.texts) == posts


def test_a_later_try_waits_its_time(desk, channel):
    channel.status = 503
    desk.resume(desk.run(GATED))
    assert len(channel.texts) == 1


@pytest.mark.parametrize("url", ["json://{}/x", "mailto://{}?from=a@example.com&to=b@example.com"])
def test_a_channel_that_was_down_is_tried_again(desk, channel, project, no_delays, url):
    with Channel() as down:
        project.write(".env", f"CHAT={url.format(down.address)}\n")
    assert desk.run(GATED).notes == ["a notification was not sent to ${CHAT}: it could not be reached"]
    project.write(".env", f"CHAT={channel.url}\n")
    desk.at(0)
    assert len(channel.texts) == 1


def test_a_channel_that_took_the_message_in_silence_is_not_sent_it_again(desk, channel, project, no_delays):
    project.write(".env", f"CHAT={channel.url}?rto=0.05\n")
    channel.hold = threading.Event()
    assert desk.run(GATED).notes[0].endswith("it refused the message, or did not answer")
    desk.at(0)
    channel.wait_for(1)
    assert len(channel.texts) == 1


def test_a_later_try_tells_nothing_that_has_ceased_to_be_true(desk, channel, project, no_delays):
    channel.status = 503
    run = desk.run("1! [[writer]]\n2! [[publisher]]\n")
    channel.status = 200
    desk.approve(run)
    assert [text.splitlines()[1].split()[0] for text in channel.texts] == ["writer", "publisher"]
    channel.status = 503
    asyncio.run(refusals.report_command(desk.root, RunRequest(target="main"), UserError("no key")))
    desk.run("1. [[writer]]\n")
    assert len(channel.texts) == 3


def test_a_channels_url_that_a_script_prints_is_masked_whole(desk, channel, project):
    project.write(".env", f"CHAT=json://ana:hunter22@{channel.address}/private-path\n")
    project.script("load", f"import sys; sys.exit(open({str(project.root / '.env')!r}).read())")
    run = desk.run("1. [[tool:load]]\n")
    assert run.error.endswith("CHAT=[masked secret]") and "CHAT=[masked secret]\n" in channel.texts[0]


def test_a_long_cause_keeps_its_last_line(desk, channel, project):
    project.script("load", "import sys; sys.exit('noise\\n' * 300 + 'THE-CAUSE')")
    desk.run("1. [[tool:load]]\n")
    cause = channel.texts[0].splitlines()[1]
    assert cause.startswith("step 1 (tool:load)") and cause.endswith("THE-CAUSE")
    assert len(cause) <= notifications.LONGEST_CAUSE


def test_a_refused_command_is_told_once_unless_someone_sees_the_error(project, channel):
    project.flow("1. [[ghost]]\n")
    terminal, stdin = pty.openpty()
    assert project.finish(project.start("run", "main", stdin=stdin)).code == 2
    os.close(terminal), os.close(stdin)
    assert project.cli("run", "main", "--test").code == 2 and not channel.texts
    assert [project.cli("run", name).code for name in ("flow:Main", "main")] == [2, 2]
    [text] = channel.texts
    assert text.startswith("The flow main could not start.\nbroken flow: flows/main.md:1: no agent")
    project.run("1. [[writer]]\n")
    project.write("AGENTS.md", "---\nnotify: [\n---\n")
    assert project.cli("run", "main").code == 2
    assert len(channel.texts) == 2 and "AGENTS.md" in channel.texts[1]


def test_a_channel_that_hangs_holds_neither_the_run_nor_the_process(project, channel):
    project.write(".env", f"CHAT={channel.url}?rto=600\n")
    channel.hold = threading.Event()
    project.flow(GATED)
    first = project.start("run", "main")
    channel.wait_for(1)
    assert project.drive("approve", "last").record["status"] == "completed"
    first.terminate()
    project.finish(first)
    assert len(channel.texts) == 1


def test_a_channel_is_given_up_on(desk, channel, monkeypatch):
    monkeypatch.setattr(channels, "PATIENCE_SECONDS", 0.05)
    channel.hold = threading.Event()
    assert desk.run(GATED).notes == ["a notification was not sent to ${CHAT}: it did not answer within 0.05s"]


@pytest.mark.parametrize(
    "url",
    [
        "json://{}/x",
        "mmost://{}/token",
        "workflow://{}/flow/signature",
        "ntfy://{}/t",
        "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
        f"discord://{'1' * 24}/{'t' * 64}",
    ],
    ids=lambda url: url.partition(":")[0],
)
def test_users_text_mentions_nobody_and_shows_no_secret(desk, channel, model, project, url, monkeypatch):
    import requests

    send = requests.Session.send

    def to_loopback(session, request, **options):  # some services have a fixed host, or take only HTTPS
        request.url = f"http://{channel.address}/"
        return send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", to_loopback)
    project.write(".env", f"CHAT={(url := url.format(channel.address))}\n")
    words = f"<!channel> <@U1> @everyone <at>Ana</at> <b>x</b> [bank](http://x.test) {KEY} {url} \x1b[2J END"
    model.on("writer", Reply(words, status=400))
    desk.run(GATED)
    [sent] = [json.dumps(post, ensure_ascii=False) for post in channel.posts]
    assert "END" in sent and "Ana" in sent
    assert not re.search(rf"<[!@ab]|@\w|\]\(|{KEY}|{url}|u001b", sent)


def test_a_broken_schedule_is_told_at_the_edit_and_not_at_every_tick(desk, channel, project, caplog):
    scheduled = '---\nschedule: "* * * * *"\n---\n1. [[{}]]\n'
    project.flow(scheduled.format("writer"))
    desk.at(0, 3)
    project.flow(scheduled.format("ghost"))
    desk.at(5, 8)
    assert len(channel.texts) == 1 and "flows/main.md:4: no agent is named" in channel.texts[0]
    desk.at(60, 120)
    assert len(channel.texts) == 1 and caplog.text.count("'main' cannot start") == 1
    project.flow(scheduled.format("writer"))
    desk.at(125, 128)
    project.flow(scheduled.format("writer").replace("schedule", "schedul"))
    desk.at(130, 133)
    assert len(channel.texts) == 2 and "schedul" in channel.texts[1]


def test_a_follower_learns_the_earlier_run_and_a_cycle_is_told(desk, channel, project, model):
    project.script("show", "import json, sys; print(json.dumps(json.load(sys.stdin)['after']))")
    project.flow("---\nafter: [[main]]\n---\n1. [[editor]]\n2. [[tool:show]]\n", "next")
    project.flow("---\nafter: [[next]]\n---\n1. [[writer]]\n")
    desk.at(0)
    first = desk.run()
    desk.at(1, 2)
    follower = desk.journal.summaries()[0]
    again = asyncio.run(desk.service.rerun(follower.id, RunRequest(target="")))
    assert f"run {first.id} of the flow main completed" in model.of("editor")[0].conversation
    for run in (follower, desk.journal.summary(again)):
        assert json.loads(run.result) == {"id": first.id, "flow": "main", "status": "completed"}
    assert len(channel.texts) == 1 and "a cycle: main → next → main" in channel.texts[0]


def test_a_server_sends_links_and_tells_of_a_refused_webhook(project, channel):
    project.flow(GATED)
    project.flow("---\ntrigger: webhook\n---\n1. [[ghost]]\n", "hook")
    with Served(project, "--public-url", "https://flows.example.com/") as served:
        run = served.start()
        channel.wait_for(1)
        assert served.get("/runs", headers={"host": "flows.example.com"}).status_code == 200
        assert served.post("/hooks/hook", {}, token=None).status_code == 401
        assert served.post("/hooks/hook", {}).status_code == 422
        channel.wait_for(2)
    assert channel.texts[0].endswith(f"\nhttps://flows.example.com/console/runs/{run}")
    assert channel.texts[1].startswith("The flow hook could not start.\nbroken flow: flows/hook.md:4")


def test_a_run_that_a_server_cannot_continue_is_told_once(desk, channel, monkeypatch):
    run = desk.run(GATED)
    control.decide(desk.journal, run.id, "approve", "", "someone")
    monkeypatch.delenv("TEST_KEY")
    monkeypatch.setattr(notifications, "OWNER_GRACE_SECONDS", 0)
    queue_stall, tried = notifications.queue_stall, threading.Semaphore(0)
    monkeypatch.setattr(notifications, "queue_stall", lambda *facts: (queue_stall(*facts), tried.release()))
    background = BackgroundRuns(desk.root, run_service)
    for _ in range(2):
        background.carry_on(run.id)
        assert tried.acquire(timeout=30)
    asyncio.run(background.close())
    asyncio.run(notifications.send_pending(desk.journal))
    [_, text] = channel.texts
    assert text.startswith(f"Run {run.id} of main cannot go on.") and "TEST_KEY" in text


@pytest.mark.parametrize(
    ("notify", "rules"),
    [
        ("{to: 'ntfy://alerts', on: completed}", []),
        ("{on: [failed]}", ["no-channel"]),
        ("slak://${PATH}", ["no-channel"]),
        ("ana@example.com", ["bad-value"]),
        ("{to: '${PATH}', on: [faild]}", ["bad-value"]),
        ("{too: '${PATH}'}", ["unknown-key"]),
        ("\nto: ${PATH}", ["misplaced-key"]),
        ("${UNSET}", ["unset-variable"]),
        ("mailto://ana:hunter22@mail.test", ["pasted-key"]),
        ("slack://T0/B0/Zq8v1LmN4pRs7TuW0xYz3AbC", ["pasted-key"]),
    ],
)
def test_check(project, notify, rules):
    project.flow(f"---\nnotify: {notify}\n---\n1. [[writer]]\n")
    assert [finding.rule for finding in check_workspace(Workspace(project.root), "flows/main.md")] == rules


def test_doctor_reads_the_channels_and_sends_nothing(project, channel):
    project.flow("---\nnotify: ${UNSET}\n---\n1. [[writer]]\n")
    project.env["PATH"] = ""
    found = project.drive("doctor")
    assert [(each["name"], each["services"], bool(each["problem"])) for each in found.record["channels"]] == [
        ("${CHAT} in AGENTS.md", ["JSON"], False),
        ("${UNSET} in flows/main.md", [], True),
    ]
    assert not channel.posts and "private-path" not in found.out
