import re
from importlib import import_module
from pathlib import Path

import foldrun
from foldrun.patterns import LazyPattern, lazy_pattern


def test_a_pattern_is_compiled_only_when_it_is_used_and_keeps_its_flags():
    lazy_pattern("(")
    assert lazy_pattern("a+", re.I).findall("aA b A") == ["aA", "A"]


def test_every_lazy_pattern_compiles():
    root = Path(foldrun.__file__).parent
    users = [file for file in root.rglob("*.py") if b"= lazy_pattern(" in file.read_bytes()]
    modules = [import_module(".".join(file.relative_to(root.parent).with_suffix("").parts)) for file in users]
    patterns = [each for module in modules for each in vars(module).values() if isinstance(each, LazyPattern)]
    assert patterns
    assert all(each.pattern for each in patterns)
