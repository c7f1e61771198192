import base64
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldrun.diagnostics import UserError
from foldrun.system.secrets import MASK, Secrets, mask, patterns_of

DOTENV = '# a comment\nexport CRM_A="two words"\nCRM_B = pä$${CRM_A} # why\nCRM_EMPTY=\nCRM_C=last'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_dotenv_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / ".env").write_bytes(DOTENV.replace("\n", newline).encode(encoding))
    values = [Secrets(tmp_path).get(f"CRM_{name}") for name in ("A", "B", "EMPTY", "C")]
    assert values == ["two words", "pä$${CRM_A}", None, "last"]


def test_the_environment_wins_and_an_expanded_value_is_masked(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("CRM_TOKEN=from-the-file")
    monkeypatch.setenv("CRM_TOKEN", "from-the-shell")
    secrets = Secrets(tmp_path)
    assert secrets.expand("Bearer ${CRM_TOKEN} $5") == "Bearer from-the-shell $5"
    assert secrets.mask("sent from-the-shell.") == f"sent {MASK}."
    assert secrets.contains_mask(f"token: {MASK}")
    with pytest.raises(UserError, match="CRM_NOPE is not set"):
        secrets.expand("${CRM_NOPE}")


@pytest.mark.parametrize(
    ("values", "text", "expected"),
    [
        (["1234"], "pin 1234, id 912345", "pin *, id 912345"),
        (["1234"], r"a\n1234 b%201234 MTIzNA==", r"a\n* b%20* *=="),
        (["abcdefgh", "efghijkl"], "<abcdefghijkl>", "<*>"),
        (["abcdefgh", "abcdefgh-more"], "abcdefgh-more abcdefgh", "* *"),
        (["secret"], f"a secret and a {MASK}", "a * and a *"),
        (["key/with+signs"], r"key%2fwith%2bsigns key\/with\u002Bsigns", "* *"),
        (["line-one\nline-two"], "line-one\r\nline-two", "*"),
    ],
)
def test_what_is_masked(values, text, expected):
    assert mask(text, [pattern for value in values for pattern in patterns_of(value)]) == expected.replace(
        "*", MASK
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text('abcXYZ019 /+=&"\\\n~é😀', min_size=8, max_size=70), st.binary(max_size=60))
def test_no_encoding_of_a_secret_survives(value, before):
    patterns = patterns_of(value)
    for spelled in (value, quote(value), quote(value, safe=""), quote_plus(value), json.dumps(value)[1:-1]):
        assert mask(f"<{spelled}>", patterns).strip("<>\\") == MASK
    for encode in (base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes):
        encoded = encode(before + value.encode() + b"!").decode()
        masked = mask(encoded, patterns)
        left = len(masked.replace(MASK, "").replace("\n", "").rstrip("="))
        assert MASK in masked
        assert left <= len(before) * 4 // 3 + 4


def test_a_text_that_was_masked_before_is_masked_for_a_later_secret_too(tmp_path):
    secrets, text = Secrets(tmp_path), "the code is violet-walrus-4821"
    assert secrets.mask(text) == text
    secrets.protect("violet-walrus-4821")
    assert "walrus" not in secrets.mask(text)
