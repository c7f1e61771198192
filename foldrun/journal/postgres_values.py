"""Makes PostgreSQL take and give the placeholders and values that SQLite does."""

import re
from functools import lru_cache
from itertools import count

from psycopg import adapters
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Dumper, Loader
from psycopg.types.numeric import Int8Dumper


@lru_cache(maxsize=512)
def numbered(sql: str) -> str:
    """Each ? outside quotes becomes $1, $2 and so on."""
    numbers = count(1)
    return re.sub(r"'[^']*'|\?", lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], sql)


class _TextDumper(Dumper):
    """PostgreSQL's text cannot hold NUL. This escape keeps the order of texts, and their prefixes."""

    oid = adapters.types["text"].oid

    def dump(self, obj: str) -> bytes:
        return obj.encode().replace(b"\1", b"\1\2").replace(b"\0", b"\1\1")


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return bytes(data).replace(b"\1\1", b"\0").replace(b"\1\2", b"\1").decode()


class _IntegerDumper(Dumper):
    """Always 64 bits, and True is 1."""

    oid = Int8Dumper.oid

    def dump(self, obj: int) -> bytes:
        return b"%d" % obj


class _NumericLoader(Loader):
    """A sum of integers is `numeric`, which would arrive as a Decimal."""

    def load(self, data: Buffer) -> int | float:
        digits = bytes(data)
        return float(digits) if b"." in digits else int(digits)


ADAPTERS = AdaptersMap(adapters)
ADAPTERS.register_dumper(str, _TextDumper)
ADAPTERS.register_dumper(int, _IntegerDumper)
ADAPTERS.register_dumper(bool, _IntegerDumper)
ADAPTERS.register_loader("text", _TextLoader)
ADAPTERS.register_loader("numeric", _NumericLoader)
