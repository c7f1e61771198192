import asyncio
import os
import zipfile

import pytest

from foldrun.diagnostics import UserError
from foldrun.tools import runtimes
from foldrun.tools.script import run_script
from support.step_envs import script, step_env_in


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("UV_OFFLINE", "1")


def wheel(folder, word="hello"):
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "greeting-1.0-py3-none-any.whl"
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("greeting.py", f"WORD = {word!r}")
        info = "greeting-1.0.dist-info"
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return file


def test_a_fan_out_builds_once_and_a_new_wheel_again(tmp_path, monkeypatch):
    builds, build = [], runtimes._build
    monkeypatch.setattr(runtimes, "_build", lambda *given: builds.append(given[0]) or build(*given))
    name = wheel(tmp_path / "tools/job").name
    tool = script(tmp_path, "import greeting; print(greeting.WORD)", packages=(name,))

    async def words(count):
        step_env = step_env_in(tmp_path)
        return {
            done.stdout for done in await asyncio.gather(*(run_script(tool, step_env) for _ in range(count)))
        }

    assert (asyncio.run(words(6)), len(builds)) == ({"hello\n"}, 1)
    (builds[0] / "foldrun-ready").unlink()  # as a build that was cut short
    assert (asyncio.run(words(1)), len(builds)) == ({"hello\n"}, 2)
    wheel(tool.folder, "changed")
    assert asyncio.run(words(1)) == {"changed\n"}


def test_the_users_index_settings_apply_and_a_shell_script_gets_the_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_FIND_LINKS", str(wheel(tmp_path / "index").parent))
    tool = script(
        tmp_path, "python3 -c 'import greeting as g; print(g.WORD)'", "a.sh", packages=("greeting",)
    )
    assert asyncio.run(run_script(tool, step_env_in(tmp_path))).stdout == "hello\n"


@pytest.mark.parametrize(
    ("package", "cause"), [("absent-one", "(?s)cannot install.*absent-one"), ("--target=x", "an option")]
)
def test_a_failed_build_names_the_cause_and_leaves_nothing(tmp_path, package, cause):
    with pytest.raises(UserError, match=cause):
        asyncio.run(run_script(script(tmp_path, "", packages=(package,)), step_env_in(tmp_path)))
    assert not list(tmp_path.glob("home/**/pyvenv.cfg"))


@pytest.mark.parametrize("grant", ["read", "files"])  # an agent that can write makes scripts confined
def test_python_scripts_run_in_a_workdir(project, grant):
    project.env["UV_OFFLINE"] = "1"
    project.write("repo/name.txt", "repo")
    name = wheel(project.root / "tools/packaged").name
    code = "import greeting, sys\nprint(greeting.WORD, open('name.txt').read())"
    project.script("packaged", code, f"runtime: {{packages: [{name}]}}")
    fenced = "import yaml\nprint(open('name.txt').read())"
    project.write("tools/fenced.md", f"---\ndescription: Reads.\n---\n```python\n{fenced}\n```\n")
    project.agent("worker", f"tools: [{grant}]")
    outcome = project.run(
        "---\nworkdir: repo\n---\n1. [[worker]] go\n2. [[tool:packaged]]\n2. [[tool:fenced]]"
    )
    results = [outcome.step(f"tool:{tool}")["result"].strip() for tool in ("packaged", "fenced")]
    assert results == ["hello repo", "repo"]


def test_a_value_that_starts_with_a_dash_is_one_word_after_its_name(tmp_path):
    tool = script(tmp_path, "import sys; print(sys.argv[1:])")
    finished = asyncio.run(run_script(tool, step_env_in(tmp_path), arguments={"q": "--force -x", "n": -3}))
    assert finished.stdout == "['--q', '--force -x', '--n', '-3']\n"
