"""Takes docs/console.png. It needs Chromium: uv run --extra server docs/pictures/console.py"""

import re

from invoices import ROOT, workspace
from playwright.sync_api import sync_playwright

from support.browser import launch, sign_in
from support.served import Served

with workspace() as project, Served(project) as served, sync_playwright() as playwright:
    run = project.drive("run", "invoices", code=3).record["id"]
    page = launch(playwright, "chromium").new_page(viewport={"width": 1240, "height": 1075})
    project.cli("token", "create", "accounts", "--scope", "read", "--scope", "approve", "--scope", "run")
    sign_in(page, re.search(r"http\S+", project.cli("token", "link", "accounts").out)[0])
    page.goto(f"{served.url}/console/runs/{run}")
    page.screenshot(path=ROOT / "docs/console.png")
