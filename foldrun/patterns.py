"""Regular expressions that are compiled on first use, since most runs need few of them."""

import re
from typing import cast


class LazyPattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self._source = pattern, flags

    def __getattr__(self, name: str) -> object:
        found = self.__dict__[name] = getattr(re.compile(*self._source), name)
        return found


def lazy_pattern(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """It has a compiled pattern's methods, but cannot be passed to the functions of `re`."""
    return cast("re.Pattern[str]", LazyPattern(pattern, flags))
