"""The scheduler on random flows with random outcomes, with no I/O."""

import asyncio
import random

from hypothesis import given
from hypothesis import strategies as st

from foldrun.diagnostics import Span
from foldrun.engine.flow.walker import walk
from foldrun.engine.job import Frame, groups_of
from foldrun.engine.markers import Presence
from foldrun.journal.events import Outcome, ResultRef
from foldrun.workspace.plan import Agent, AgentStep, Flow, Group, Loop, ModelChoice

SPAN = Span("flows/main.md")
AGENT = Agent(name="a", span=SPAN, description="", body="")


@st.composite
def flows(draw):
    groups = []
    for number in range(1, draw(st.integers(1, 5)) + 1):
        loops = st.builds(Loop, repeats=st.integers(1, 2), back_to=st.none() | st.integers(1, number))
        steps = [
            AgentStep(
                id=f"s{number}-{place}",
                name="a",
                span=SPAN,
                group=number,
                agent=AGENT,
                model=ModelChoice(),
                optional=draw(st.booleans()),
                case=draw(st.sampled_from([None, None, "X", "Y"])),
                loop=draw(st.none() | loops),
            )
            for place in range(draw(st.integers(1, 3)))
        ]
        groups.append(Group(number, tuple(steps)))
    return Flow(name="main", span=SPAN, groups=tuple(groups))


class DiceHost:
    """Outcomes depend on the seed and the key alone; finishing order depends on `jitter`."""

    def __init__(self, seed, jitter):
        self.seed, self.jitter = seed, random.Random(jitter)
        self.ran, self.skipped, self.open = [], [], []

    async def run(self, job):
        assert all(other.step.group == job.step.group for other in self.open)
        self.open.append(job)
        for _ in range(self.jitter.randrange(3)):
            await asyncio.sleep(0)
        self.open.remove(job)
        statuses = ["completed"] * 4 + ["failed"] + ([] if job.last_round else ["again"] * 4)
        status = random.Random(f"{self.seed}{job.key}").choice(statuses)
        self.ran.append((job, status))
        return Outcome(status=status, ref=ResultRef(key=job.key, agent="a", produced=status != "failed"))

    async def skip(self, job, reason):
        self.skipped.append(job)

    def warn(self, text):
        assert text.startswith("no case")

    def holds_back(self, job):
        return False

    async def find_markers(self, refs, markers):
        return {m: random.Random(f"{self.seed}{refs}{m}").choice(list(Presence)) for m in markers}

    async def settle(self, job, handle):
        assert job.step.optional


def walked(flow, seed, jitter=0):
    host = DiceHost(seed, jitter)
    return host, asyncio.run(walk(flow, host, Frame(), None))


@given(flows(), st.integers(0, 999))
def test_the_walk_does_not_depend_on_finishing_order(flow, seed):
    (first, one), (second, other) = walked(flow, seed, 1), walked(flow, seed, 2)
    assert one == other
    assert {job.position: job for job, _ in first.ran} == {job.position: job for job, _ in second.ran}


@given(flows(), st.integers(0, 999))
def test_every_step_is_accounted_for_under_a_key_of_its_own(flow, seed):
    host, end = walked(flow, seed)
    jobs = [job for job, _ in host.ran] + host.skipped
    assert len({job.key for job in jobs}) == len({job.position for job in jobs}) == len(jobs)
    assert {job.step.id for job in jobs} == {step.id for group in flow.groups for step in group.steps}
    assert bool(end.error) == any(status == "failed" and not job.step.optional for job, status in host.ran)


@given(flows(), st.integers(0, 999))
def test_a_step_never_sees_a_round_that_was_sent_back(flow, seed):
    host, _ = walked(flow, seed)
    sent_back = {job.key for job, status in host.ran if status == "again"}
    for job, _ in host.ran:
        seen = [handle.key for group in groups_of(job.results) for handle in group.refs]
        assert not sent_back.intersection(seen)
        assert len({key.partition("@")[0] for key in seen}) == len(seen)
