"""Agents and flows in markdown, and a Python API on the same journal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foldrun.api import resume as resume
    from foldrun.api import resume_async as resume_async
    from foldrun.api import run as run
    from foldrun.api import run_async as run_async
    from foldrun.diagnostics import UserError as UserError
    from foldrun.journal.records import Progress as Progress
    from foldrun.journal.records import RunRecord as RunRecord
    from foldrun.journal.records import StepRecord as StepRecord
    from foldrun.programs.agents import Agent as Agent
    from foldrun.programs.agents import AgentHandle as AgentHandle
    from foldrun.programs.agents import Group as Group
    from foldrun.programs.context import Context as Context
    from foldrun.programs.decisions import Answer as Answer
    from foldrun.programs.decisions import Choice as Choice
    from foldrun.programs.decisions import Decider as Decider
    from foldrun.programs.decisions import Score as Score
    from foldrun.programs.decisions import YesNo as YesNo
    from foldrun.programs.definition import program as program
    from foldrun.programs.errors import AgentBusy as AgentBusy
    from foldrun.programs.errors import AgentStopped as AgentStopped
    from foldrun.programs.errors import BudgetSpent as BudgetSpent
    from foldrun.programs.errors import CallFailed as CallFailed
    from foldrun.programs.errors import Declined as Declined
    from foldrun.programs.errors import InvalidOutput as InvalidOutput
    from foldrun.programs.errors import LimitReached as LimitReached
    from foldrun.programs.errors import ProviderFailed as ProviderFailed
    from foldrun.programs.errors import TimedOut as TimedOut
    from foldrun.programs.errors import UnusableReply as UnusableReply
    from foldrun.tables.read import read_rows as read_rows

# Each public name's module is imported on first use. Every command imports this package, so importing them
# all here would slow every start.
_EXPORTS = {
    "diagnostics": "UserError",
    "journal.records": "Progress RunRecord StepRecord",
    "programs.agents": "Agent AgentHandle Group",
    "api": "resume resume_async run run_async",
    "programs.context": "Context",
    "programs.decisions": "Answer Choice Decider Score YesNo",
    "programs.definition": "program",
    "programs.errors": "AgentBusy AgentStopped BudgetSpent CallFailed Declined InvalidOutput LimitReached "
    "ProviderFailed TimedOut UnusableReply",
    "tables.read": "read_rows",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names.split():
                return getattr(import_module(f"foldrun.{module}"), name)
        raise AttributeError(f"module 'foldrun' has no attribute {name!r}")
