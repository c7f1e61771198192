"""The built-in tools' names, spelt as in Claude Code where it has them, and what runs a script tool."""

GROUPS: dict[str, tuple[str, ...]] = {
    "read": ("Read", "Glob", "Grep"),
    "files": ("Read", "Glob", "Grep", "Write", "Edit"),
    "bash": ("Bash",),
    "fetch": ("WebFetch",),
    "web": ("WebFetch", "WebSearch"),
    "search": ("search_files",),
    "history": ("recall_runs", "read_run"),
}

# foldrun.io's names for two of the groups.
GROUP_ALIASES = {"write": "files", "code": "bash"}

BUILTIN = tuple(dict.fromkeys(tool for group in GROUPS.values() for tool in group))

ASK_USER = "request_user_input"

# Agents get these tools without listing them in `tools:`, so their names matter only in `disallowed-tools:`.
UNGRANTED = ("open_document", "remember", ASK_USER)

# Claude Code tools that foldrun lacks, each with the nearest that it has. Naming one grants nothing.
CLAUDE_CODE_ONLY: dict[str, str | None] = {
    "MultiEdit": "Edit",
    "NotebookEdit": "Edit",
    "NotebookRead": "Read",
    "LS": "Glob",
    "BashOutput": "Bash",
    "KillShell": "Bash",
    "Agent": None,
    "Task": None,
    "TodoWrite": None,
    "Skill": None,
    "SlashCommand": None,
    "AskUserQuestion": None,
    "ExitPlanMode": None,
}


_SUFFIXES = {
    **dict.fromkeys(("python", "python3"), "py"),
    **dict.fromkeys(("bash", "shell"), "sh"),
    **dict.fromkeys(("javascript", "node"), "js"),
    **dict.fromkeys(("powershell", "pwsh"), "ps1"),
    "typescript": "ts",
    "ruby": "rb",
    "perl": "pl",
}
# The interpreter for each file suffix. Python and shell scripts are not here, because their interpreter has
# to be searched for.
INTERPRETERS = {
    **dict.fromkeys(("js", "mjs", "cjs", "ts"), ("node",)),
    "zsh": ("zsh",),
    "rb": ("ruby",),
    "pl": ("perl",),
    "php": ("php",),
    "lua": ("lua",),
    "r": ("Rscript",),
    "ps1": ("pwsh", "-NoProfile", "-File"),
}


def suffix_of(language: str) -> str:
    """The file suffix for a code fence's language."""
    return _SUFFIXES.get(language.lower(), language.lower())
