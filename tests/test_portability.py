"""Every module imports where Unix's own modules and names are missing."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, importlib, os, pkgutil, signal, sys
import foldrun

gc.disable()  # collections, here and at exit, would be a third of the cost

def load_all():
    loaded = []
    for found in pkgutil.walk_packages(foldrun.__path__, "foldrun."):
        try:
            loaded.append(importlib.import_module(found.name).__name__)
        except ModuleNotFoundError as error:
            if error.name in UNIX_MODULES:
                raise
    return loaded

UNIX_MODULES = ("fcntl", "pwd", "grp", "resource", "termios", "tty", "pty")
here = load_all()  # libraries choose their platform now, so only foldrun's modules are put to the test
for name in here:
    del sys.modules[name]
sys.platform = sys.argv[1]
if sys.platform == "win32":
    sys.modules.update(dict.fromkeys(UNIX_MODULES))
    for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_DIRECTORY", "killpg", "getuid", "setsid", "fork"):
        delattr(os, name)
    del signal.SIGKILL, signal.SIGHUP
assert "foldrun.cli" in here
assert load_all() == here
gc.freeze()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="imitates the other systems")
@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_every_module_imports(project, platform):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, platform], env=project.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
