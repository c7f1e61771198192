"""What runs a script, by its suffix or its fence's language."""

_SUFFIXES = {
    **dict.fromkeys(("python", "python3"), "py"),
    **dict.fromkeys(("bash", "shell"), "sh"),
    **dict.fromkeys(("javascript", "node"), "js"),
    **dict.fromkeys(("powershell", "pwsh"), "ps1"),
    "typescript": "ts",
    "ruby": "rb",
    "perl": "pl",
}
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
    return _SUFFIXES.get(language.lower(), language.lower())
