import os
import random
import sys
import time

import pytest
from durability.ordeal import EVERY_COMMIT, NEVER, chosen, ordeal_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launcher adopts orphans as Linux does")
KILLS = int(os.environ.get("FOLDRUN_TEST_KILLS", "3"))


@pytest.fixture
def ordeal(tmp_path, width, journal_url):
    with ordeal_in(tmp_path, width, journal_url) as prepared:
        yield prepared
        print(dict(prepared.seen))


# One instance at a time, so that every run makes the same commits and none is missed.
@pytest.mark.parametrize("width", [1])
@pytest.mark.parametrize(
    ("first", "doubt"), [(1, "had acted"), (2, "had not acted")], ids=["before", "after"]
)
def test_a_kill_at_every_commit_changes_nothing(ordeal, first, doubt):
    unbroken = ordeal.drive(NEVER)
    moments = chosen(range(first, ordeal.moments + 1, 2), first)
    assert [step["key"] for step in unbroken["steps"]] == [
        *("lister", "analyst#1", "analyst#2", "writer", "critic", "writer@2", "critic@2"),
        *("flow:release", "flow:release/sender", "tool:post"),
    ]
    for moment in moments:
        assert ordeal.drive(moment) == unbroken, f"killed at moment {moment}"
    kills = {"runs": len(moments) + 1, "kills": len(moments)}
    with_doubts = kills | {f"mail {doubt}": 1, f"post {doubt}": 1}
    assert (with_doubts if EVERY_COMMIT else kills).items() <= ordeal.seen.items() <= with_doubts.items()


@pytest.mark.parametrize("width", [2])
def test_kills_at_random_times_change_nothing(ordeal):
    unbroken = ordeal.drive()
    began = time.monotonic()
    assert ordeal.drive() == unbroken
    # Scaled to this machine, so that kills land all through a run. The first run also paid for imports.
    longest = (time.monotonic() - began) * 0.7
    chance = random.Random(7)
    while (left := KILLS - ordeal.seen["kills"]) > 0:
        delays = [chance.uniform(0, longest) for _ in range(min(left, 4))]
        kills = ordeal.seen["kills"]
        assert ordeal.drive(delays=delays) == unbroken, f"killed after {delays} s"
        if ordeal.seen["kills"] == kills:
            longest *= 0.9
