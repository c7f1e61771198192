import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from foldrun.diagnostics import UserError
from support.step_envs import put, step_env_in

RUN = ".foldrun/runs/r1"


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "desk"
    for path in (".env", "knowledge/prices.md", "memory/a.md", "storage/a.csv", "agents/worker/scripts/x.py"):
        put(root, path)
    (root / "storage/out").symlink_to(put(tmp_path, "outside.txt"))
    (root / "storage/keys").symlink_to(root / ".env")
    (root / "storage/prices").symlink_to(root / "knowledge/prices.md")
    (root / "storage/dangling").symlink_to(tmp_path / "new.txt")
    return root


def rights(step_env, path):
    granted = ""
    for letter, resolve in (("r", step_env.readable), ("w", step_env.writable)):
        try:
            resolve(path)
            granted += letter
        except UserError:
            pass
    return granted


@pytest.mark.parametrize(
    "path",
    [
        *("storage/a.csv", "./storage//a.csv", "../../storage/a.csv", "workspace/storage/a.csv"),
        *(r"..\..\storage\a.csv", "Storage/a.csv", "{root}/storage/a.csv", "state/../storage/a.csv"),
    ],
)
def test_spellings_of_one_file(root, path):
    step_env, path = step_env_in(root), path.format(root=root)
    assert step_env.readable(path) == step_env.writable(path) == root / "storage/a.csv"


def test_bare_names_take_the_nearest(root, tmp_path):
    step_env = step_env_in(root, library=tmp_path / "shared")
    assert step_env.readable("scripts/x.py") == root / "agents/worker/scripts/x.py"
    assert step_env.readable("knowledge/prices.md") == root / "knowledge/prices.md"
    assert step_env.readable("library/knowledge/x.md") == tmp_path / "shared/knowledge/x.md"
    assert step_env.writable("outputs/x.md") == root / RUN / "outputs/x.md"
    assert step_env.writable("memory/b.md") == root / "memory/b.md"
    assert not (root / ".foldrun").exists()


@pytest.mark.parametrize(
    ("expected", "paths"),
    [
        ("rw", "state/new/x workspace/memory/b.md outputs/a/b"),
        ("r", "workspace/knowledge/prices.md agent.md ../../flows/x.md inputs/x storage/prices notes.md"),
        ("r", "workspace/outputs/x workspace/.env.example workspace/STORAGE/x"),
        ("", "workspace/.env workspace/.ENV ../../.env.local storage/keys storage/.env"),
        ("", "workspace/.git/HEAD workspace/.foldrun/journal.db workspace/.FOLDRUN/journal.db"),
        ("", "workspace/.foldrun/runs/r2/outputs/x storage/repo/.git/config"),
        ("", "../../../outside.txt storage/out storage/dangling /storage/a.csv ~/x ../../../DESK/x a\0b"),
    ],
)
def test_who_may_do_what(root, expected, paths):
    step_env = step_env_in(root)
    assert {path: rights(step_env, path) for path in paths.split()} == dict.fromkeys(paths.split(), expected)


@pytest.mark.parametrize(
    ("workdir", "expected", "paths"),
    [
        (".", "rw", "src/app.py README.md outputs/x"),
        (".", "r", ".git/index .git/refs/heads/x"),
        (".", "r", "flows/x.md FLOWS/x.md agents.md .claude/x .git .GIT/Hooks/x a/.git/hooks/x"),
        (".", "", ".env .git/config .foldrun/journal.db ../outside.txt"),
        ("..", "rw", "outside.txt desk/src/x workspace/state/x"),
        ("..", "r", "desk/agents/worker/agent.md"),
        ("..", "", "desk/.env desk/.foldrun/journal.db .env"),
        ("repo", "r", "workspace/src/x"),
        ("agents/worker", "r", "agent.md"),
        (".foldrun/worktrees/a", "rw", "src/x flows/x.md"),
    ],
)
def test_a_workdir_opens_all_but_keys_hooks_and_definitions(root, workdir, expected, paths):
    step_env = step_env_in(root, workdir=root / workdir)
    assert {path: rights(step_env, path) for path in paths.split()} == dict.fromkeys(paths.split(), expected)


def test_in_a_workdir_bare_places_are_the_repositorys(root):
    step_env = step_env_in(root, workdir=root / "repo")
    assert step_env.writable("storage/x") == root / "repo/storage/x"
    assert step_env.writable("workspace/storage/x") == root / "storage/x"


@pytest.mark.parametrize(
    ("path", "told"),
    [
        ("/storage/a.csv", "outside the workspace.*did you mean storage/a.csv"),
        ("storage/out", "symlink that leads outside"),
        ("workspace/outputs/d.md", "read-only.*such as outputs/d.md"),
        ("workspace/.env", "out of an agent's reach"),
    ],
)
def test_a_refusal_names_the_cause(root, path, told):
    with pytest.raises(UserError, match=told):
        step_env_in(root).writable(path)


def test_a_missing_file_suggests_the_one_meant(root):
    assert step_env_in(root).policy.missing("state/A.csv").hint == "did you mean storage/a.csv?"


NAMES = ["..", ".", "", "workspace", "storage", "outputs", "knowledge", "out", "prices", ".env", "desk", "x"]


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(NAMES), max_size=6), st.sampled_from("/\\"))
def test_no_path_writes_outside_the_places(root, names, separator):
    step_env, path = step_env_in(root), separator.join(names)
    if "w" in rights(step_env, path):
        assert any(step_env.writable(path).is_relative_to(root / p) for p in ("storage", f"{RUN}/outputs"))
    if "r" in rights(step_env, path):
        assert step_env.readable(path).is_relative_to(root)
        assert step_env.readable(path).name != ".env"
