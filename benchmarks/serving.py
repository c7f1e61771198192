"""`foldrun serve` under load, against the tests' scripted model: python benchmarks/serving.py"""

import resource
import socket
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import httpx

from support.model import Model, Reply
from support.project import Project
from support.served import Served, events_in

RUNS = 200


def chain(steps):
    return "".join(f"{number}. [[writer]] — part {number}\n" for number in range(1, steps + 1))


def crowd(project, model, served):
    project.flow(chain(3))
    model.on("writer", Reply("done", hold=(release := threading.Event())))
    began = time.monotonic()
    runs = [served.start() for _ in range(RUNS)]
    model.wait_for("writer", RUNS)
    headers, limits = {"authorization": f"Bearer {served.token}"}, httpx.Limits(max_connections=None)
    with httpx.Client(headers=headers, limits=limits, trust_env=False, timeout=60) as client:
        requests = [client.build_request("GET", f"{served.url}/runs/{run}/stream") for run in runs]
        streams = [client.send(request, stream=True) for request in requests]
        released = time.monotonic()
        release.set()
        with ThreadPoolExecutor(RUNS) as pool:
            seen = list(pool.map(lambda stream: list(events_in(stream.iter_lines())), streams))
    whole = sum(
        events[-1][1] == {"status": "completed"} and sum(e[1].get("kind") == "reply" for e in events) == 3
        for events in seen
    )
    print(f"{whole} of {RUNS} streams whole, {model.peak()} calls open at once")
    print(f"  started in {released - began:.1f} s, finished in {time.monotonic() - released:.1f} s")


def latency(project, model, served):
    project.flow(chain(40))
    model.on("writer", Reply("first", delay=1), Reply("done", delay=0.07))
    process = project.start("run", "main", "--quiet")
    model.wait_for("writer")
    events = served.events(served.get("/runs").json()[0]["id"])
    delays = [time.time() - data["at"] for _, data, _ in events if data.get("kind") == "reply"]
    project.finish(process)
    print(f"from another process: median {statistics.median(delays):.3f} s, worst {max(delays):.3f} s")


def stalled(project, model, served):
    project.flow(chain(100))
    model.on("writer", "word " * 20_000)
    for readers in (0, 5):
        run, address = served.start(), httpx.URL(served.url)
        sockets = [socket.create_connection((address.host, address.port)) for _ in range(readers)]
        for each in sockets:
            head = f"Host: localhost\r\nAuthorization: Bearer {served.token}"
            each.sendall(f"GET /runs/{run}/stream HTTP/1.1\r\n{head}\r\n\r\n".encode())
        for _ in range(600):
            if (record := served.get("/runs?limit=1").json()[0])["ended_at"]:
                break
            time.sleep(0.1)
        seconds = record["ended_at"] - record["started_at"]
        print(f"{readers} stalled readers: {record['status']} in {seconds:.2f} s")
        for each in sockets:
            each.close()


if __name__ == "__main__":
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    for measure in (crowd, latency, stalled):
        with TemporaryDirectory() as folder, Model() as model, Project(Path(folder), model) as project:
            project.agent("writer")
            with Served(project) as served:
                measure(project, model, served)
