"""The web console. Its pages only read: whatever changes a run goes through the JSON API."""

from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from foldrun.pages.rendering import STATIC
from foldrun.server.console import flows, runs
from foldrun.server.console.visit import page

routes: list[BaseRoute] = [
    Route("/", page(runs.listing)),
    Route("/console/waiting", page(runs.waiting)),
    Route("/console/runs/{id}", page(runs.one)),
    Route("/console/runs/{id}/step", page(runs.step)),
    Route("/console/runs/{id}/instances", page(runs.instances)),
    Route("/console/flows", page(flows.listing)),
    Route("/console/flows/{name:path}", page(flows.one)),
    Mount("/console/static", StaticFiles(directory=STATIC)),
]
