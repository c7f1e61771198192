"""The tools that come with foldrun."""

from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Tool


def builtin_tool(name: str, step_env: StepEnvironment) -> Tool | None:
    """A module is imported only when an agent is granted its tool, which keeps start-up short."""
    match name:
        case "Read":
            from foldrun.tools.builtin.files import read_tool as make
        case "Write":
            from foldrun.tools.builtin.files import write_tool as make
        case "Edit":
            from foldrun.tools.builtin.files import edit_tool as make
        case "Glob":
            from foldrun.tools.builtin.search import glob_tool as make
        case "Grep":
            from foldrun.tools.builtin.search import grep_tool as make
        case "search_files":
            from foldrun.tools.builtin.search_files import search_tool as make
        case "Bash":
            from foldrun.tools.builtin.bash import bash_tool as make
        case "WebFetch":
            from foldrun.tools.builtin.web_fetch import fetch_tool as make
        case "remember":
            from foldrun.tools.builtin.remember import remember_tool as make
        case "recall_runs":
            from foldrun.tools.builtin.history import recall_runs_tool as make
        case "read_run":
            from foldrun.tools.builtin.history import read_run_tool as make
        case _:
            return None  # WebSearch, which the provider runs
    return make(step_env)
