"""Starts a run from the console's form, whose fields arrive as the text that was typed."""

import re

import msgspec
from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from foldrun.console.start_form import FormErrors, Schema, Typed, read_fields
from foldrun.diagnostics import CheckFailed, UserError
from foldrun.runs.background import NewRun, flow_plan
from foldrun.runs.control import Conflict
from foldrun.server.auth import require
from foldrun.server.http import START_FORM_PATH, as_json
from foldrun.workspace.resolving.index import Workspace


class StartForm(Struct, forbid_unknown_fields=True):
    flow: str
    key: str  # the same for every click on one form, so that it starts one run
    fields: dict[str, Typed] = {}
    task: str = ""
    test: bool = False
    sample: str = ""
    fresh: bool = False
    batch: bool = False


async def start(request: Request) -> Response:
    await run_in_threadpool(require, request, "run")
    try:
        form = msgspec.json.decode(await request.body(), type=StartForm)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"The form cannot be read: {error}") from None
    caller = await run_in_threadpool(require, request, "run", form.flow)
    background = request.app.state.background
    try:
        plan = await run_in_threadpool(lambda: flow_plan(Workspace(background.root), form.flow))
        wanted = await run_in_threadpool(_new_run, form, plan.flow.inputs)
        return as_json({"id": await background.submit(wanted, caller.name, f"form-{form.key}")}, 202)
    except FormErrors as error:
        return as_json({"error": error.message, "fields": error.by_field}, 400)
    except CheckFailed:
        raise UserError("Nothing was started, since the flow has errors. See its findings.") from None
    except Conflict:
        raise Conflict(
            "This form has already started a run, with other values. Run starts a second."
        ) from None


def _new_run(form: StartForm, declared: dict[str, Schema]) -> NewRun:
    errors, inputs, sample = {}, {}, form.sample.strip()
    if sample and not re.fullmatch(r"[1-9][0-9]{0,8}", sample):
        # The colon keeps this key apart from the errors of inputs, whose names have none.
        errors[":sample"] = "Enter a whole number from 1, or leave it empty."
    try:
        inputs = read_fields(declared, form.fields)
    except FormErrors as error:
        errors |= error.by_field
    if errors:
        raise FormErrors(errors)
    return NewRun(
        flow=form.flow,
        task=form.task or None,
        inputs=inputs,
        test=form.test,
        sample=int(sample) if sample else None,
        fresh=form.fresh,
        batch=form.batch,
    )


routes = [Route(START_FORM_PATH, start, methods=["POST"])]
