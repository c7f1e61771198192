import pytest
from cluster.rig import rows

from support.channel import Channel

pytestmark = pytest.mark.cluster


def test_gates_that_several_workers_open_make_one_message(cluster, project):
    rows(project, 6)
    project.flow("1! [[publisher]]\n", "inner")
    cluster.workers(["one", "two"])
    with Channel() as channel:
        flow = f"---\nnotify: {channel.url}\n---\n1. [[flow:inner]]\n   each: rows of storage/rows.csv\n"
        project.run(flow, code=3)
        project.drive("resume", "last", code=3)
    assert len(channel.texts) == 1 and "(6 times)" in channel.texts[0]
