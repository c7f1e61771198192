"""The job of bill.py on Bespoke Curator, in batch mode and with its cache. Takes the provider's URL."""

import csv
import os
import sys
from importlib import import_module
from pathlib import Path

from pydantic import create_model

# Curator and LiteLLM read these as they are imported.
os.environ.update(OPENAI_API_KEY="none", TELEMETRY_ENABLED="false", LITELLM_LOCAL_MODEL_COST_MAP="True")
curator, datasets = import_module("bespokelabs.curator"), import_module("datasets")


class TicketStep(curator.LLM):
    def prompt(self, row):
        turns = {"system": row["system"], "user": f"Ticket {row['id']}: {row['text']}"}
        return [{"role": role, "content": content} for role, content in turns.items()]

    def parse(self, row, response):
        return row | dict(response)


def ask(agent, fields, rows):
    step = TicketStep(
        "gpt-4o-mini",
        response_format=create_model(agent, **dict.fromkeys(fields, (str, ...))),
        batch=True,
        backend="openai",
        backend_params={"base_url": sys.argv[1], "batch_check_interval": 1},
    )
    # Curator's cache goes by the data set, so the prompt is put there for a change to it to be noticed.
    system = {"system": Path(f"agents/{agent}/agent.md").read_text()}
    return step(datasets.Dataset.from_list([row | system for row in rows])).dataset


with open("storage/tickets.csv", newline="") as table:
    tickets = ask("sorter", ["topic", "priority"], csv.DictReader(table))
urgent = [ticket for ticket in tickets if ticket["priority"] == "HIGH"]
ask("drafter", ["reply"], urgent).to_csv("outputs/replies.csv")
