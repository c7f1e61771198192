"""Runs foldrun commands in forks of one warm process, and kills them where it is told to.

Each line of stdin is an order, and each line of stdout an outcome. This is Linux only: it adopts what a
killed command leaves behind and waits for it, so that a script cannot act after the test has looked.
"""

import ctypes
import gc
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib import import_module

from foldrun.cli import main
from foldrun.journal import run_log
from foldrun.journal.sqlite import Sqlite
from foldrun.providers import batches

PR_SET_CHILD_SUBREAPER = 36
HANG_SECONDS = 60


def die_at(moment, tally):
    """A commit has two moments, before and after. The tally counts them across a run's commands."""
    # A commit on a timer would shift the count from run to run. Kills at random times cover those.
    run_log.LAZY_SECONDS = HANG_SECONDS
    batches.LISTING_SECONDS = 0  # the scripted server lists a batch as soon as it has it

    def tick():
        with open(tally, "ab", buffering=0) as file:
            file.write(b".")
            if file.tell() == moment:
                os.kill(os.getpid(), signal.SIGKILL)

    (tick_on_postgres if "FOLDRUN_JOURNAL" in os.environ else tick_on_sqlite)(tick)


def tick_on_postgres(tick):
    from foldrun.journal.postgres import Postgres

    commit = Postgres._commit

    def counted_commit(db):
        tick()
        commit(db)
        tick()

    Postgres._commit = counted_commit


def tick_on_sqlite(tick):
    transaction = Sqlite.transaction

    @contextmanager
    def counted_transaction(db):
        with transaction(db):
            yield
            tick()
        tick()

    def counted(change):
        def counted_change(db, *statement):
            if db._connection.in_transaction:
                return change(db, *statement)
            tick()
            changed = change(db, *statement)
            tick()
            return changed

        return counted_change

    Sqlite.transaction = counted_transaction
    Sqlite.change = counted(Sqlite.change)


def be_the_command(order, out, err, modules):
    signal.alarm(HANG_SECONDS)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(out.fileno(), 1)
    os.dup2(err.fileno(), 2)
    if order["moment"] is not None:
        die_at(order["moment"], order["tally"])
    sys.argv = ["foldrun", *order["args"]]
    try:
        main()
    except SystemExit as ending:
        modules.write("\n".join(sys.modules))
        for stream in (sys.stdout, sys.stderr, modules):
            stream.flush()
        os._exit(ending.code)


def carry_out(order):
    with (
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as err,
        tempfile.TemporaryFile("w+") as modules,
    ):
        if (child := os.fork()) == 0:
            be_the_command(order, out, err, modules)
        if order["seconds"] is not None:
            time.sleep(order["seconds"])
            os.kill(child, signal.SIGKILL)  # not yet waited for, so the id is still the child's
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with suppress(ChildProcessError):
            while True:
                os.wait()
        for file in (out, err, modules):
            file.seek(0)
        if code >= 0:
            warm_up(modules.read().split())
        return [code, out.read(), err.read()]


def warm_up(names):
    for name in names:
        if name not in sys.modules:
            with suppress(ImportError):  # some are put there by their package, and cannot be imported
                import_module(name)
    gc.freeze()


if __name__ == "__main__":
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    for line in sys.stdin:
        print(json.dumps(carry_out(json.loads(line))), flush=True)
