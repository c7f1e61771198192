"""Temporal's development server on loopback, with its state in a file so that it can be restarted."""

import asyncio
import os
import shutil
import socket
import subprocess
import time

STARTUP = 60  # seconds


def program():
    return os.environ.get("FOLDRUN_TEST_TEMPORAL") or shutil.which("temporal")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Temporal:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port = folder, free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._process = None
        # Left on, the version check reports to Temporal's makers.
        self._env = {"HOME": str(folder), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}

    def start(self):
        log = self.folder / "temporal.log"
        with log.open("a") as output:
            self._process = subprocess.Popen(
                [
                    *(program(), "server", "start-dev", "--ip", "127.0.0.1", "--port", str(self.port)),
                    *("--headless", "--db-filename", self.folder / "temporal.db"),
                    *("--dynamic-config-value", "frontend.enableServerVersionCheck=false"),
                ],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + STARTUP
        while not self._serves():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"Temporal did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)

    def _serves(self):
        ask = [program(), "workflow", "count", "--address", self.address, "--command-timeout", "5s"]
        return subprocess.run(ask, env=self._env, capture_output=True).returncode == 0

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self):
        self.stop()
        self.start()

    def histories(self):
        """The history of every workflow that the server holds."""
        from temporalio.client import Client

        async def fetch():
            client = await Client.connect(self.address)
            return [history async for history in client.list_workflows().map_histories()]

        return asyncio.run(fetch())
