"""The manual's commands that no test here runs: by page, how each one begins, and why."""

IN_CI = "It installs packages or runs other tests, so a script in .ci/ runs it."
BENCHMARK = "It measures time, which needs a machine that is otherwise idle."
INSTALLER = "It installs packages. .ci/installs installs with pip from a wheel and from git instead."

NOT_RUN = {
    "README.md": {"uv run --extra local foldrun run weekly": IN_CI, "uv run pytest": IN_CI},
    "docs/console.md": {"FOLDRUN_TEST_BROWSER=1 uv run pytest": IN_CI},
    "docs/local-model.md": {"uv run --extra local foldrun run weekly": IN_CI, "pip install": INSTALLER},
    "docs/mcp.md": {
        "claude mcp add": "It needs Claude Code. tests/runners/test_mcp_client_real.py runs it in CI."
    },
    "docs/performance.md": {
        "uv run python benchmarks/": BENCHMARK,
        "uv run python tests/lsp/timings.py": BENCHMARK,
        "PYTHONPATH=tests uv run python tests/console/timings.py": BENCHMARK,
        "time uv run": BENCHMARK,
    },
    "docs/telemetry.md": {"pip install": INSTALLER},
}
