"""The recurring job of bill.py on DocETL, with its cache of calls. Takes the provider's URL."""

import os
import sys
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

# With no network, tiktoken needs the tables that come with LiteLLM.
tables = distribution("litellm").locate_file("litellm/litellm_core_utils/tokenizers")
os.environ.update(OPENAI_API_KEY="none", LITELLM_LOCAL_MODEL_COST_MAP="True", TIKTOKEN_CACHE_DIR=str(tables))


def ask(agent, *fields):
    """The ticket comes last, so that the provider can cache the rest."""
    prompt = Path(f"agents/{agent}/agent.md").read_text() + "\nTicket {{ input.id }}: {{ input.text }}"
    return {
        "name": agent,
        "type": "map",
        "prompt": prompt,
        "output": {"schema": dict.fromkeys(fields, "string")},
    }


urgent = {
    "name": "urgent",
    "type": "code_filter",
    "code": "def transform(row): return row['priority'] == 'HIGH'",
}
operations = [ask("sorter", "topic", "priority"), urgent, ask("drafter", "reply")]
step = {"name": "job", "input": "tickets", "operations": [operation["name"] for operation in operations]}
pipeline = {
    "datasets": {"tickets": {"type": "file", "path": "storage/tickets.csv"}},
    "default_model": "openai/gpt-4o-mini",
    "default_lm_api_base": sys.argv[1],
    "operations": operations,
    "pipeline": {"steps": [step], "output": {"type": "file", "path": "outputs/replies.csv"}},
}
import_module("docetl.runner").DSLRunner(pipeline, max_threads=64).load_run_save()
