"""`Bash`: a shell command, held to the path policy by the operating system."""

from foldrun.messages import Json, ToolSpec
from foldrun.system.bench import Bench
from foldrun.tools.base import Output, Tool

_PARAMETERS: dict[str, Json] = {
    "type": "object",
    "properties": {
        "command": {"type": "string", "description": "The command to run"},
        "timeout": {
            "type": "number",
            "exclusiveMinimum": 0,
            "description": "Seconds after which it is ended",
        },
    },
    "required": ["command"],
}


def bash_tool(bench: Bench) -> Tool:
    async def run(arguments: dict[str, Json]) -> Output:
        timeout = arguments.get("timeout")
        finished = await bench.shell(arguments["command"], timeout=timeout, confined=bench.sandbox)
        parts = [finished.stdout, f"stderr:\n{finished.stderr}" if finished.stderr.strip() else ""]
        if finished.code:
            # The cause goes first, where a cut cannot take it.
            parts = [
                "The command " + ("timed out" if finished.timed_out else f"exited with {finished.code}"),
                parts[1],
                f"stdout:\n{finished.stdout}" if finished.stdout.strip() else "",
            ]
        return Output("\n".join(filter(None, parts)) or "(no output)", is_error=bool(finished.code))

    return Tool(spec=ToolSpec("Bash", _description(bench), _PARAMETERS), run=run)


def _description(bench: Bench) -> str:
    sentences = [
        "Run a shell command. Each call starts afresh in your working folder, "
        "and what it leaves running in the background is ended."
    ]
    if bench.policy.workdir:
        sentences.append(
            "The working folder is the project you work on. In a command, write $FOLDRUN_OUTPUTS for "
            "outputs/ and $FOLDRUN_WORKSPACE for workspace/, as in $FOLDRUN_WORKSPACE/storage/notes.md."
        )
    if bench.sandbox:
        own = "the working folder, " if bench.policy.workdir else ""
        sentences.append(
            f"It can write only to {own}outputs/, the workspace's storage/, state/ and memory/, "
            "and $TMPDIR, which is emptied after each call."
        )
        sentences.append("It can use the network." if bench.network else "It has no network.")
    return " ".join(sentences)
