"""Calls a built-in tool as the agent loop does."""

import asyncio
import json

from foldrun.tools.calling import call_tool

SECRET = "crm-secret-424242"


def use(factory, bench, **arguments):
    return asyncio.run(call_tool(factory(bench), json.dumps(arguments), bench))


def told(factory, bench, **arguments):
    output = use(factory, bench, **arguments)
    assert not output.is_error, output.text
    return output.text


def refusal(factory, bench, **arguments):
    output = use(factory, bench, **arguments)
    assert output.is_error and output.wrote is None, output.text
    return output.text
