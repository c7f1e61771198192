"""Ties a test to the examples that it checks.

`@pytest.mark.manual(PAGE, *WORDS)` claims those in the code blocks that hold any of the words, or else the
whole page's. The test fails unless it runs each of them through the `page` fixture.
"""

import pytest
from manual.not_run import NOT_RUN

from support.manual import Reader, covered


def pytest_configure(config):
    config.addinivalue_line("markers", "manual(page, *words): checks those examples of the manual")


@pytest.fixture
def page(request, project):
    name, *words = request.node.get_closest_marker("manual").args
    excused = tuple(NOT_RUN.get(name, ()))
    return Reader(
        project, name, [each for each in covered(name, *words) if not each.text.startswith(excused)]
    )


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    result = yield
    if pyfuncitem.get_closest_marker("manual"):
        left = [each.text for each in pyfuncitem.funcargs["page"].left]
        assert not left, f"run these examples too, and check what they did: {left}"
    return result


@pytest.fixture
def leads(project):
    project.write("storage/leads.csv", "company\nAcme Ltd\nBolt\n")
