"""Masks the secrets in a fan-out's items. An item that was altered by chance is never used as data."""

from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.engine.job import Job
from foldrun.engine.run import Run
from foldrun.journal.events import Items
from foldrun.journal.stored import encode
from foldrun.messages import Json
from foldrun.system.secrets import MASK, Secrets
from foldrun.workspace.plan import WRITING_TOOLS, AgentStep, BaseStep, CliStep, ToolStep, every_step


def masked_items(run: Run, job: Job, items: Items, source: str, *, are_data: bool) -> Items:
    """`are_data` is false for a model's words, which may speak of a mask that the model was shown."""
    secrets = run.folder.secrets
    if not secrets.contains_mask(secrets.mask(encode(items.values))):
        return items
    values = [_masked(value, secrets) for value in items.values]
    altered = [
        at for at, value in enumerate(values) if value != items.values[at] or (are_data and _has_mask(value))
    ]
    if not altered:
        return items
    by_chance = next((at for at in altered if secrets.may_match_by_chance(encode(items.values[at]))), None)
    first = altered[0] if by_chance is None else by_chance
    noun = "row" if job.step.each and job.step.each.over == "rows" else "item"
    names = secrets.variables_in(encode(items.values[first]))
    secret = f"the secret in {' and '.join(names)}" if names else "a secret"
    more = f" (one of {len(altered):,})" if len(altered) > 1 else ""
    problem = f"{source}: {noun} {first + 1}{more} holds {secret}, which is masked"
    user = next(filter(_uses_data, (job.step, *every_step(run.plan.flow))), None)
    if user and by_chance is not None:
        raise UserError(
            f"{problem}, so {user.name} would save or act on wrong data",
            "take the secret out of the data; if the match is chance, give the secret a less common value",
        )
    return replace(items, values=values, notes=[*items.notes, problem])


def _uses_data(step: BaseStep) -> bool:
    """Any step of the flow counts, since an item is handed on with its results."""
    if step.saves or isinstance(step, ToolStep | CliStep):
        return True
    grants = step.agent.grants if isinstance(step, AgentStep) else None
    return bool(grants and (grants.declared or WRITING_TOOLS.intersection(grants.builtin)))


def _has_mask(value: Json) -> bool:
    return MASK in encode(value)


def _masked(value: Json, secrets: Secrets) -> Json:
    """Each value is masked by itself, since a mask in place of a number would not be JSON."""
    if isinstance(value, dict):
        return {secrets.mask(name): _masked(inner, secrets) for name, inner in value.items()}
    if isinstance(value, list):
        return [_masked(inner, secrets) for inner in value]
    text = value if isinstance(value, str) else encode(value)
    return value if (masked := secrets.mask(text)) == text else masked
