"""The names that an eval's cases may use for the parts of a flow."""

import re
from collections.abc import Iterator

from foldrun.workspace.names import fold
from foldrun.workspace.plan import AgentStep, Flow, Group, Step, every_step, is_pipeline

JUDGE = "judge"
# What `given:` calls the decision on each kind of gate.
DECISIONS = {"approve": "gate", "ask": "answer", "event": "event"}
VERDICTS = {"approve": "approved", "approved": "approved", "reject": "rejected", "rejected": "rejected"}


def agent_names(flow: Flow) -> set[str]:
    """The agents that may be asked for a reply, colleagues included."""
    agents = [step.agent for step in every_step(flow) if isinstance(step, AgentStep)]
    return {agent.name for agent in agents} | {each.name for agent in agents for each in agent.colleagues}


def given_names(flow: Flow) -> set[str]:
    """Every name that `given:` may supply."""
    return agent_names(flow) | {name for step in every_step(flow) for name in _gates_and_judge(step)}


def given_names_of(step: Step) -> set[str]:
    return given_names(Flow(name="", span=step.span, groups=(Group(1, (step,)),)))


def ran_names(flow: Flow) -> dict[str, str]:
    """Each folded name that `ran:` takes, to its name in the record. `tool:` and `flow:` are optional."""
    steps = {step.name for step in every_step(flow) if not is_pipeline(step)}
    names = sorted(agent_names(flow) | steps)
    return {fold(name.rpartition(":")[2]): name for name in names} | {fold(name): name for name in names}


def verdict_of(text: str) -> tuple[str | None, str]:
    """`reject: too long` as its verdict and its note."""
    word, *note = re.split(r"[\s:,.]+", text.strip(), maxsplit=1)
    return VERDICTS.get(word.lower()), "".join(note)


def _gates_and_judge(step: Step) -> Iterator[str]:
    yield from (DECISIONS[gate.kind] for gate in step.gates if gate.kind in DECISIONS)
    if step.judge:
        yield JUDGE
    if isinstance(step, AgentStep):
        if step.agent.grants.asked:
            yield DECISIONS["approve"]
        if step.agent.can_ask_user:
            yield DECISIONS["ask"]
