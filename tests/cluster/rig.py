"""Points a scratch workspace at Temporal and PostgreSQL, and runs its workers."""

import subprocess
import sys
import time

from support.project import KEY

PATIENCE = 90  # seconds; a lost worker alone takes fifteen to notice


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def sender(request):
    """The worker that made a request: each has its own key. The calling process is ''."""
    return request.headers["authorization"].partition(KEY)[2].removeprefix("-")


def rows(project, count):
    project.write("storage/rows.csv", "name\n" + "".join(f"ROW-{n}-\n" for n in range(count)))


class Cluster:
    def __init__(self, project, temporal, postgres):
        self.project, self.temporal, self.postgres = project, temporal, postgres
        self.processes = {}
        project.env |= {"FOLDRUN_TEMPORAL": temporal.address, "FOLDRUN_JOURNAL": postgres.new_database()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name, process in self.processes.items():
            process.kill()
            process.wait()
            print(f"--- worker {name}\n{self.log(name)[-3000:]}")

    def workers(self, names, *options):
        """Start a worker for each name, and wait until all are ready."""
        for name in names:
            with (self.project.home / f"{name}.log").open("w") as log:
                self.processes[name] = subprocess.Popen(
                    [sys.executable, "-m", "foldrun", "worker", *map(str, options)],
                    cwd=self.project.root,
                    env=self.project.env | {"TEST_KEY": f"{KEY}-{name}"},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
        until(lambda: all(map(self._ready, names)), "the workers")

    def _ready(self, name):
        assert self.processes[name].poll() is None, self.log(name)
        return "ready" in self.log(name)

    def log(self, name):
        return (self.project.home / f"{name}.log").read_text()

    def completed(self, process):
        outcome = self.project.finish(process, seconds=PATIENCE)
        assert outcome.code == 0, str(outcome)
        return outcome
