import pytest
from hypothesis import given
from hypothesis import strategies as st

from foldrun.engine.job import Done, Failed
from foldrun.engine.markers import Presence, is_value, presence, stands_alone
from foldrun.engine.replies import read_picks, read_value, without_thinking
from foldrun.engine.steps.items import lines_of

ABSENT, APPEARS, LEADS = Presence


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("BUG", LEADS),
        ("**Bug.**", LEADS),
        ("## bug", LEADS),
        ("> - `BUG`: it crashes", LEADS),
        ("1. __BUG__ in the parser", LEADS),
        ("First line\r\nbug\r\n", LEADS),
        ("This looks like a BUG.", APPEARS),
        ("Verdict: **BUG**", APPEARS),
        ("It is not a BUG, or rather it is a BUG", APPEARS),
        ("The casino BUG", APPEARS),
        ("No.\nI see a BUG", APPEARS),
        ("Bug reports are welcome", ABSENT),
        ("Turn DEBUG on", ABSENT),
        ("BUGS everywhere", ABSENT),
        ("see BUG_REPORT", ABSENT),
        ("It is a NON-BUG", ABSENT),
        ("This is not a BUG", ABSENT),
        ("NOT A **BUG**", ABSENT),
        ("There is no BUG", ABSENT),
    ],
)
def test_how_a_marker_is_present(reply, expected):
    assert presence("BUG", reply) == expected


@pytest.mark.parametrize(
    ("reply", "approved"),
    [
        ("Good.\n**APPROVED**", True),
        ("approved!", True),
        ("✅ APPROVED", True),
        ("APPROVED once the citation is fixed", False),
        ("NOT APPROVED", False),
        ("APPROVED?", False),
        ("~~APPROVED~~", False),
    ],
)
def test_approval_must_stand_alone(reply, approved):
    assert stands_alone("APPROVED", reply) is approved


@pytest.mark.parametrize(
    ("data", "found"),
    [
        ("BUG", True),
        ({"kind": "bug"}, True),
        ({"kind": "Bug."}, True),
        (["BUG"], True),
        ({"why": "a BUG"}, False),
        ({"BUG": 1}, False),
        ({"a": {"kind": "BUG"}}, False),
    ],
)
def test_in_json_only_a_top_level_value_counts(data, found):
    assert is_value("BUG", data) is found


@pytest.mark.parametrize(
    ("reply", "picks", "ignored"),
    [
        ("Plan.\n- **emailer**: send it\ndeleter: wipe", [("emailer", "send it")], 1),
        ("1. [[Data_Enricher]]: look\n   at Acme", [("data-enricher", "look\nat Acme")], 0),
        ("**emailer:** one\n\n`emailer`: two", [("emailer", "one"), ("emailer", "two")], 0),
        ("emailer: not at the end\nOn reflection nobody is needed.", [], 0),
        ("emailer: x\n" * 7, [("emailer", "x")] * 5, 2),
    ],
)
def test_picks_end_the_reply(reply, picks, ignored):
    found, passed_over = read_picks(reply, ["emailer", "data-enricher"])
    assert (found, len(passed_over)) == (picks, ignored)


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ('{"a": 1}', {"a": 1}),
        ('```json\n1\n```\nBetter:\n```JSON\n{"a": 2}\n```\nDone.', {"a": 2}),
        ("```python\nx = 1\n```\n```\n[1]\n```", [1]),
        ('```json\n{"code": "```py\\nx\\n```"}\n```', {"code": "```py\nx\n```"}),
        ('Here: ```json {"a": 1} ```', {"a": 1}),
        ("123456789012345678901234567890", 123456789012345678901234567890),
    ],
)
def test_the_json_value_of_a_reply(reply, value):
    assert read_value(reply, None) == Done(reply, value)


@pytest.mark.parametrize("reply", ["NaN", "{'a': 1}", "[" * 100_000, "Sure!"])
def test_what_is_not_json_is_refused(reply):
    assert "not valid JSON" in read_value(reply, None).reason


@pytest.mark.parametrize(
    "reasoning", ["Maybe\nSPAM\n</think>\n\n", "</think>\r\n", "```\nx\n```\n</think>\n"]
)
def test_reasoning_needs_no_opening_tag(reasoning):
    assert without_thinking(f"{reasoning}Genuine.") == "Genuine."


@pytest.mark.parametrize(
    "reply",
    [
        "Split at </think>\nand keep the rest.",
        "Look for\n</think> in the text.",
        "It ends so.\n```\n</think>\n```",
        "The closing tag is:\n\n</think>\n\nStrip it.",
        "An example.\n<think>\nHm.\n</think>\nHello.",
    ],
)
def test_a_reply_about_the_tag_is_kept_whole(reply):
    assert without_thinking(reply) == reply


def test_lines_lose_their_markers_and_nothing_else():
    reply = "```text\n- a\n\n2. b\r\n* [ ] c\n-5 degrees\n3.14 is pi\n---\n```"
    assert lines_of(reply) == ["a", "b", "c", "-5 degrees", "3.14 is pi"]


@given(st.text(alphabet='BUGnot a*_`#>-1.:~[]{}"\n é', max_size=200))
def test_any_reply_can_be_read(reply):
    if stands_alone("BUG", reply):
        assert presence("BUG", reply) == LEADS
    assert isinstance(read_value(reply, None), Done | Failed)
    assert len(read_picks(reply, ["a"])[0]) <= 5
    assert all(line == line.strip() and line for line in lines_of(reply))
