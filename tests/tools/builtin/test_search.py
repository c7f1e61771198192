import os
import shutil
import subprocess
from pathlib import Path

import pytest

from foldrun.system.secrets import MASK
from foldrun.tools import content
from foldrun.tools.builtin import search
from foldrun.tools.builtin.files import read_tool, write_tool
from foldrun.tools.builtin.search import MOST_LINES, glob_tool, grep_tool
from foldrun.tools.builtin.search_files import search_tool
from support.builtins import SECRET, refusal, told
from support.shell import git
from support.step_envs import put, step_env_in


@pytest.fixture
def root(tmp_path):
    return tmp_path / "desk"


@pytest.fixture
def step_env(root):
    step_env = step_env_in(root)
    step_env.secrets.protect(SECRET)
    return step_env


def test_only_what_is_in_reach_and_not_ignored_is_found(root, step_env):
    put(root, ".gitignore", "/*\n!/knowledge\n!/src\nstorage/\nstate/*\n*.log\n")
    put(root, "memory/.gitignore", "*\n")
    hidden = (".env", "src/.env.local", ".git/config", ".foldrun/x", "build/a", "src/a.log", "../outside/a")
    for path in (*hidden, "storage/a/b.md", "state/c", "memory/d.md", "src/e.py"):
        put(root, path, "needle")
    (root / "storage/out").symlink_to(root.parent / "outside")
    (root / "storage/out.txt").symlink_to(root.parent / "outside/a")
    (root / "storage/env.txt").symlink_to(root / ".env")
    (root / "storage/loop").symlink_to(root / "storage")
    os.mkfifo(root / "storage/pipe")
    told(write_tool, step_env, file_path="outputs/f.md", content="needle")
    found = ["outputs/f.md", "state/c", "storage/a/b.md", "workspace/memory/d.md", "workspace/src/e.py"]
    assert told(grep_tool, step_env, pattern="needle").splitlines() == [f"{name}:1:needle" for name in found]
    assert [n for n in told(glob_tool, step_env, pattern="*").splitlines() if ".gitignore" not in n] == found
    assert {told(read_tool, step_env, file_path=name) for name in found} == {"1\tneedle"}
    assert told(grep_tool, step_env, pattern="needle", path="build") == "workspace/build/a:1:needle"
    assert told(search_tool, step_env, query="needle").count("needle") == 3


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_workdir_lists_what_git_lists(root):
    repo = root / "repo"
    put(repo, ".gitignore", "*.log\r\n!keep.log\r\n/top\r\nbuild/\r\ndocs/**/*.tmp\r\n# c\r\n\\#x\r\n")
    put(repo, "a/.gitignore", "!b.log\n/only\n")
    put(repo, "docs/.gitignore", "/*\nm.py\n!/x\n")
    for folder in ("", "a/", "a/b/", "docs/", "docs/x/", "build/"):
        for name in ("b.log", "keep.log", "top", "only", "t.tmp", "#x", "m.py"):
            put(repo, folder + name)
    put(repo, "a/build")
    git = ["git", "-C", repo, "-c", "core.excludesFile="]
    subprocess.run([*git, "init", "-q"], check=True)
    put(repo, ".git/info/exclude", "a/m.py\n")
    listed = subprocess.check_output([*git, "ls-files", "-o", "--exclude-standard"], text=True).split()
    step_env = step_env_in(root, workdir=Path("repo"))
    assert told(glob_tool, step_env, pattern="**").split() == sorted(listed)
    assert told(glob_tool, step_env, pattern="a/**").split() == sorted(
        n for n in listed if n.startswith("a/")
    )


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.csv", "a.csv w/c.csv"),
        ("storage/*.csv", "a.csv"),
        ("../../storage/*.{csv,md}", "a.csv b.md"),
        ("workspace/storage/**/c.*", "w/c.csv"),
        ("storage/w/", "w/c.csv"),
        ("storage/b.md", "b.md"),
    ],
)
def test_globs(root, step_env, pattern, found):
    for name in ("a.csv", "b.md", "w/c.csv"):
        put(root, f"storage/{name}")
    assert told(glob_tool, step_env, pattern=pattern).split() == [f"storage/{name}" for name in found.split()]


@pytest.mark.parametrize("streamed", [False, True])
def test_grep_matches_line_by_line(root, step_env, monkeypatch, streamed):
    if streamed:
        monkeypatch.setattr(content, "READ_WHOLE", 0)
        monkeypatch.setattr(content, "BLOCK", 64)
    put(root, "storage/a", ("pad\r\n" * 200 + "one\r\ntwo\r\n\r\none twö\r\n").encode("utf-16"))
    put(root, "storage/binary", b"one two\0\x81")
    assert told(grep_tool, step_env, pattern=r"one\s+tw") == "storage/a:204:one twö"
    assert told(grep_tool, step_env, pattern="^$") == "storage/a:203:"
    assert told(grep_tool, step_env, pattern="TWO$", ignore_case=True, glob="a") == "storage/a:202:two"


def test_grep_says_when_it_finds_nothing_but_skipped_something(root, step_env):
    put(root, ".gitignore", "*.log\n.env\n")
    put(root, ".env", "A=1")
    assert told(grep_tool, step_env, pattern="crash") == "No lines match."
    put(root, "storage/a.log", "crash")
    assert "git ignores was skipped" in told(grep_tool, step_env, pattern="crash")
    assert told(grep_tool, step_env, pattern="crash", path="storage/a.log") == "storage/a.log:1:crash"


def test_secrets_cannot_be_probed(root, step_env):
    put(root, "storage/a", "x" * 900 + f" key={SECRET} " + "y" * 900)
    assert told(grep_tool, step_env, pattern="key=crm") == "No lines match."
    assert f"key={MASK} yyy" in told(grep_tool, step_env, pattern="key=")
    assert told(search_tool, step_env, query="424242") == "No files match."


def test_bad_patterns_and_floods_end_with_a_reason(root, step_env, monkeypatch):
    monkeypatch.setattr(search, "SPARE_SECONDS", 0.05)
    put(root, "storage/a", "a" * 60 + "!\n" + "row\n" * 2000)
    assert "too long" in refusal(grep_tool, step_env, pattern="(a|aa)+$")
    assert "not a valid" in refusal(grep_tool, step_env, pattern="f(")
    assert "repeats" in refusal(grep_tool, step_env, pattern="(a{60000}){60000}")
    assert "did you mean storage" in refusal(grep_tool, step_env, pattern="a", path="workspace/storag")
    assert f"Cut at {MOST_LINES} lines" in told(grep_tool, step_env, pattern="row")


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("when are refunds paid", "refunds.md"),
        ('refund" OR (NEAR* -body:', "refunds.md"),
        ("policies", "other.md"),
        ("CAFE", "other.md"),
        ("東京", "japan.md"),
        ("japan", "japan.md"),
    ],
)
def test_search_ranks_words_and_takes_no_syntax(root, step_env, query, best):
    put(root, "knowledge/refunds.md", "A refund is paid within ten days.")
    put(root, "knowledge/other.md", "Our café policy. " + "Filler words. " * 600 + "No refund.")
    put(root, "knowledge/japan.md", "本社は東京にあります")
    assert told(search_tool, step_env, query=query).splitlines()[0] == f"workspace/knowledge/{best}"


def test_search_finds_a_korean_word_before_its_particle(root, step_env):
    put(root, "knowledge/policy.md", "환불은 삼십일 안에 가능합니다.")
    put(root, "knowledge/other.md", "불편한 환경")
    found = told(search_tool, step_env, query="환불")
    assert found == "workspace/knowledge/policy.md\n  환불은 삼십일 안에 가능합니다."


def test_search_sees_each_write(step_env):
    for word in ("walrus", "heron"):
        told(write_tool, step_env, file_path="state/a", content=f"one {word}")
        assert told(search_tool, step_env, query="walrus heron") == f"state/a\n  one {word}"


def test_a_tracked_file_is_found_though_a_rule_ignores_it(root, step_env):
    put(root, ".gitignore", "build/\n*.log\n*.env\nstorage/\n")
    for path in ("build/tracked", "build/other", "a.log", "prod.env", "storage/b"):
        put(root, path, "needle")
    git(root, "init")
    git(root, "add -f build/tracked a.log prod.env storage/b")
    found = ["storage/b", "workspace/a.log", "workspace/build/tracked"]
    assert told(grep_tool, step_env, pattern="needle").splitlines() == [f"{name}:1:needle" for name in found]


def test_a_query_that_is_cut_says_so(step_env):
    query = " ".join(f"w{number}" for number in range(33))
    assert "first 32 words" in told(search_tool, step_env, query=query)
