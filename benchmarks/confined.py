"""What a confined call costs beside many files: python benchmarks/confined.py"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from foldrun.system.run_folder import RunFolder
from foldrun.system.secrets import Secrets
from foldrun.system.step_environment import StepEnvironment

FILES, CALLS = 20_000, 30


async def median_ms(root: Path, folders: int, confined: bool) -> float:
    for number in range(FILES if folders else 0):
        (folder := root / "storage" / str(number % folders)).mkdir(parents=True, exist_ok=True)
        (folder / str(number)).touch()
    run = RunFolder(root, "run", library=None, secrets=Secrets(root), date="2027-01-01", inputs={})
    step_env, times = StepEnvironment(run, "worker", None), []
    for _ in range(CALLS):
        start = time.perf_counter()
        assert (await step_env.shell("true", confined=confined)).code == 0
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    for folders, confined in ((0, False), (0, True), (20, True), (2_000, True), (10_000, True)):
        with tempfile.TemporaryDirectory() as root:
            print(f"{confined=} {folders=}: {asyncio.run(median_ms(Path(root), folders, confined)):.0f} ms")
