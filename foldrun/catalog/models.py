"""What each family of models takes."""

import re
from functools import cache

from msgspec import Struct

from foldrun.catalog.data import read_table
from foldrun.catalog.tiers import EFFORTS


class Traits(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults describe a model that nothing is known about."""

    pattern: str = ""
    efforts: tuple[str, ...] = EFFORTS
    output_cap: int | None = None
    strict_schemas: bool = False


@cache
def _families() -> list[Traits]:
    return read_table("models.yaml", list[Traits])


def traits_of(model_id: str) -> Traits:
    name = model_id.lower().replace(".", "-")
    return next((family for family in _families() if re.search(family.pattern, name)), Traits())
