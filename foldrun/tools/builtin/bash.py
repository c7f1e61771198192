"""`Bash`: a shell command, held to the path policy by the operating system."""

from foldrun.messages import Json
from foldrun.system.step_environment import StepEnvironment
from foldrun.tools.base import Output, Tool, process_output, spec, text

_COMMAND = {"command": text("The command to run")}
_TIMEOUT = {"type": "number", "exclusiveMinimum": 0, "description": "Seconds after which it is ended"}


def bash_tool(step_env: StepEnvironment) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        timeout = arguments.get("timeout")
        finished = await step_env.shell(arguments["command"], timeout=timeout, confined=step_env.sandbox)
        return process_output(finished, "The command")

    return Tool(spec=spec("Bash", _description(step_env), _COMMAND, timeout=_TIMEOUT), run=run)


def _description(step_env: StepEnvironment) -> str:
    sentences = [
        "Run a shell command. Each call starts afresh in your working folder, "
        "and what it leaves running in the background is ended."
    ]
    if step_env.policy.workdir:
        sentences.append(
            "The working folder is the project you work on. In a command, write $FOLDRUN_OUTPUTS for "
            "outputs/ and $FOLDRUN_WORKSPACE for workspace/, as in $FOLDRUN_WORKSPACE/storage/notes.md."
        )
    if step_env.sandbox:
        own = "the working folder, " if step_env.policy.workdir else ""
        sentences.append(
            f"It can write only to {own}outputs/, the workspace's storage/, state/ and memory/, "
            "and $TMPDIR, which is emptied after each call."
        )
        sentences.append("It can use the network." if step_env.network else "It has no network.")
    return " ".join(sentences)
