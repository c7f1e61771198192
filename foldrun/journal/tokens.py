"""The server's bearer tokens, with their sign-in links and sessions. The journal keeps only hashes.

A link or a session is a row whose name is its token's, then a space, which no token's name has.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from foldrun.diagnostics import UserError
from foldrun.journal.store import Journal
from foldrun.journal.stored import decode, encode
from foldrun.workspace.names import fold

Scope = Literal["read", "run", "approve", "steer"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
LINK_SECONDS, SESSION_SECONDS = 24 * 3600, 30 * 24 * 3600
_NAME = re.compile(r"\w[\w.@-]{0,63}")
# Prefixes the stored hash of a sign-in link's code, so that the code cannot be used as a bearer token.
_LINK = "link "


class Caller(Struct, frozen=True, kw_only=True):
    name: str
    scopes: tuple[str, ...]
    flows: tuple[str, ...] = ()  # empty for every flow
    created_at: float
    expires_at: float | None = None

    def may(self, scope: str, flow: str | None = None) -> bool:
        """Whether it has the scope for that flow, or for any flow if none is given."""
        return scope in self.scopes and (
            flow is None or not self.flows or fold(flow) in map(fold, self.flows)
        )

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


def create(
    journal: Journal,
    name: str,
    scopes: Iterable[str],
    flows: Iterable[str] = (),
    seconds: float | None = None,
    acts_as: str | None = None,
) -> str:
    """`acts_as` is the author of what the token does, if that is not its name."""
    # People and models see the name as the author of decisions and steering, so it is kept plain.
    if not _NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot be a token's name", "use up to 64 letters, digits and . _ @ -")
    now, token = time.time(), _new_token()
    caller = Caller(
        name=acts_as if acts_as and _NAME.fullmatch(acts_as) else name,
        scopes=tuple(dict.fromkeys(scopes)),
        flows=tuple(dict.fromkeys(flows)),
        created_at=now,
        expires_at=None if seconds is None else now + seconds,
    )
    if not _add(journal, name, _hash(token), caller):
        raise UserError(f"a token is already named {name}", f"end it with `foldrun token revoke {name}`")
    return token


def authenticate(journal: Journal, token: str) -> Caller | None:
    row = journal.db.row("SELECT caller FROM tokens WHERE hash = ?", _hash(token))
    caller = decode(row[0], Caller) if row else None
    return None if caller is None or caller.has_expired else caller


def unexpired(journal: Journal) -> list[Caller]:
    """Each under the name that revokes it."""
    rows = journal.db.rows("SELECT name, caller FROM tokens ORDER BY name")
    callers = (replace(decode(text, Caller), name=name) for name, text in rows if " " not in name)
    return [caller for caller in callers if not caller.has_expired]


def revoke(journal: Journal, name: str) -> None:
    """Its links and sessions end with it."""
    sql = "DELETE FROM tokens WHERE name = ? OR substr(name, 1, CAST(? AS INTEGER)) = ?"
    if not journal.db.atomically(lambda: journal.db.change(sql, name, len(name) + 1, f"{name} ")):
        raise _no_such_token(name)


def new_link(journal: Journal, name: str) -> str:
    """The code of a link that signs one browser in as that token."""
    code = secrets.token_urlsafe(32)
    with journal.db.transaction():
        rows = {key: decode(text, Caller) for key, text in journal.db.rows("SELECT name, caller FROM tokens")}
        if " " in name or name not in rows or rows[name].has_expired:
            raise _no_such_token(name)
        if not rows[name].may("read"):
            hint = "make one with `foldrun token create NAME --scope read`, and any other scopes"
            raise UserError(f"the token {name} lacks the scope read, which every page needs", hint)
        for key in (key for key, caller in rows.items() if " " in key and caller.has_expired):
            journal.db.change("DELETE FROM tokens WHERE name = ?", key)
        link = _expiring_within(rows[name], LINK_SECONDS)
        _add(journal, f"{name} {secrets.token_hex(8)}", _LINK + _hash(code), link)
    return code


def address_file(root: Path) -> Path:
    """Holds the address of the server that last started on this workspace."""
    return root / ".foldrun/address"


def is_unused_link(journal: Journal, code: str) -> bool:
    stored = journal.db.value("SELECT caller FROM tokens WHERE hash = ?", _LINK + _hash(code))
    return bool(stored) and not decode(stored, Caller).has_expired


def redeem(journal: Journal, code: str) -> str | None:
    """Turns a link into a session, and returns the session's token."""
    link, session = _LINK + _hash(code), _new_token()
    row = journal.db.row("SELECT name, caller FROM tokens WHERE hash = ?", link)
    if row is None or decode(row[1], Caller).has_expired:
        return None
    if not (owner := journal.db.row("SELECT caller FROM tokens WHERE name = ?", row[0].partition(" ")[0])):
        return None
    caller = _expiring_within(decode(owner[0], Caller), SESSION_SECONDS)
    # A single UPDATE makes the link single-use: if two browsers, or a browser and `revoke`, race for it, only
    # the first finds the row.
    sql = "UPDATE tokens SET hash = ?, caller = ? WHERE hash = ?"
    return session if journal.db.change(sql, _hash(session), encode(caller), link) else None


def end_session(journal: Journal, token: str) -> None:
    """A program's token has no expiry, and is left alone."""
    if (caller := authenticate(journal, token)) and caller.expires_at:
        journal.db.change("DELETE FROM tokens WHERE hash = ?", _hash(token))


def _expiring_within(caller: Caller, seconds: float) -> Caller:
    return replace(caller, expires_at=min(time.time() + seconds, caller.expires_at or float("inf")))


def _add(journal: Journal, name: str, hashed: str, caller: Caller) -> bool:
    sql = "INSERT INTO tokens (name, hash, caller) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    return bool(journal.db.change(sql, name, hashed, encode(caller)))


def _no_such_token(name: str) -> UserError:
    return UserError(f"no token is named {name!r}", "`foldrun token list` shows them")


def _new_token() -> str:
    return f"foldrun_{secrets.token_urlsafe(32)}"


def _hash(token: str) -> str:
    """A token has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
