"""Where a step's tools, script and checks work."""

from foldrun.agent.context import Run
from foldrun.steps.job import Job
from foldrun.system.bench import Bench
from foldrun.workspace.plan import AgentStep


async def bench_for(run: Run, job: Job) -> Bench:
    step = job.step
    if isinstance(step, AgentStep):
        agent = step.agent
        return run.folder.bench(agent.name, agent.folder, secrets=agent.secrets, network=agent.network)
    return run.folder.bench(step.name, None)
