"""What the benchmarks share: the model server, a workspace, and timing one whole process."""

import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
FOLDRUN = str(Path(sys.executable).with_name("foldrun"))
PERSONA = "You are a careful editor. Improve the text you are given."


class Timing(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


@contextmanager
def model(latency=0.0, tool_turns=0, chunks=20, trickle=False):
    options = [str(latency), str(tool_turns), str(chunks), *(["trickle"] if trickle else [])]
    with subprocess.Popen([sys.executable, HERE / "server.py", *options], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.terminate()


def requests_served(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/count") as answer:
        return int(answer.read())


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def workspace(url, kind, size, *, wire="openai", width=100, context="previous"):
    """The files of a workload: `chain`, `tools` or `fan-out`."""
    provider = f"{{base_url: {url}/v1, format: {wire}, concurrency: {width}, models: {{default: bench}}}}"
    grants = "tools: [Read]\nworkdir: .\n" if kind == "tools" else ""
    files = {
        "AGENTS.md": f"---\nprovider: {provider}\n---\n",
        "agents/editor/agent.md": f"---\ndescription: Edits.\n{grants}---\n{PERSONA}\n",
    }
    if kind == "chain":
        steps = "".join(f"{number + 1}. [[editor]] — Improve the note.\n" for number in range(size))
        return files | {"flows/bench.md": f"---\ncontext: {context}\n---\n{steps}"}
    if kind == "tools":
        notes = {f"note-{turn}.txt": "The release is in spring.\n" * 8 for turn in range(size)}
        return files | notes | {"flows/bench.md": "1. [[editor]] — Summarise the notes.\n"}
    return files | {
        "storage/parts.csv": "part,owner\n" + "".join(f"{part},team {part % 7}\n" for part in range(size)),
        "flows/bench.md": "1. [[editor]] — Plan.\n2. [[editor]] — Do this part.\n"
        "   each: rows of storage/parts.csv\n3. [[editor]] — Merge the parts.\n",
    }


def timed(command, folder, home, *, expect=0):
    """Runs with no variable of the caller's but PATH, so that no real key can be used."""
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", "TERM": "xterm"}
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != expect:
            output.seek(0)
            sys.exit(f"{command} exited with {process.returncode}:\n{output.read()[-2000:].decode()}")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    return Timing(wall, usage.ru_utime + usage.ru_stime, kilobytes / 1024)
