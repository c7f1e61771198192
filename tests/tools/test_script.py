import asyncio

import pytest

from foldrun.diagnostics import UserError
from foldrun.tools.script import run_script
from support.step_envs import put, script, step_env_in


def run(root, tool, **options):
    return asyncio.run(run_script(tool, step_env_in(root), **options))


def test_arguments_arrive_as_text(tmp_path):
    parameters = {"properties": {"limit": {"default": 5}, "q": {}, "unsent": {}}}
    tool = script(tmp_path, "import sys; print(sys.argv[1:], input())", parameters=parameters)
    finished = run(tmp_path, tool, arguments={"q": "a b; $(no)", "on": True, "tags": ["é"]}, stdin="你好")
    flags = ["--limit", "5", "--q", "a b; $(no)", "--on", "true", "--tags", '["é"]']
    assert finished.stdout == f"{flags} 你好\n"


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        ("x=ran\r\necho $x\r\n", {"file": "run.sh"}),
        ("#!/bin/sh\r\necho ran\r\n", {"file": "run"}),
        ("echo ran", {"file": "run.txt", "interpreter": "sh -e"}),
        ("#!/no/such/python\r\nprint('ran')\r\n", {"file": "run.py"}),
        ("[[ a ]] && echo ran", {"file": None, "language": "Bash"}),
        ("import csv; csv.reader; print('ran')", {"file": None, "language": "python", "name": "csv"}),
    ],
)
def test_the_interpreter_comes_from_key_suffix_fence_or_shebang(tmp_path, code, keys):
    finished = run(tmp_path, script(tmp_path, code, **keys))
    assert (finished.stdout, finished.stderr) == ("ran\n", "")


@pytest.mark.parametrize("change", ["none", "edited", "deleted", "utf-16"])
def test_the_planned_text_runs_among_its_siblings(tmp_path, change):
    code = "import helper, pathlib\nroot = pathlib.Path(__file__).resolve().parents[2]\n"
    code += "print(helper.WORD, (root / 'storage/a').read_text())\n"
    tool = script(tmp_path, code)
    put(tool.folder, "helper.py", "WORD = 'planned'")
    put(tmp_path, "storage/a", "stored")
    if change == "deleted":
        tool.file.unlink()
    elif change != "none":
        tool.file.write_bytes(b"print('edited')" if change == "edited" else code.encode("utf-16"))
    assert run(tmp_path, tool).stdout == "planned stored\n"
    assert {file.name for file in tool.folder.iterdir()} <= {"helper.py", "run.py"}


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"file": None}, "add a line such as interpreter"),
        ({"interpreter": "no-such-program"}, "cannot start no-such-program"),
        ({"secrets": ("CRM_UNSET",)}, "CRM_UNSET is not set"),
    ],
)
def test_a_script_that_cannot_run_says_why(tmp_path, keys, told):
    with pytest.raises(UserError, match=told):
        run(tmp_path, script(tmp_path, "print(1)", **keys))
