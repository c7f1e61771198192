"""Which items of a fan-out `run --sample` takes."""

from msgspec.json import encode
from msgspec.structs import replace

from foldrun.journal.events import Items, Population
from foldrun.journal.stored import digest


def sampled(items: Items, count: int) -> Items:
    """Ranks the items by size, cuts that into `count` bands, and takes one from each.

    Size is what cost depends on most. A digest of the content chooses within a band, so the file's order
    plays no part, and the same items are taken each time. They keep their order.
    """
    total = len(items.values)
    if total <= count:
        return items
    texts = list(map(encode, items.values))
    sizes = [file.size for file in items.files] or list(map(len, texts))
    ranked = sorted(
        (size, digest(text, 8), at) for at, (size, text) in enumerate(zip(sizes, texts, strict=True))
    )
    bands = (ranked[total * band // count : total * (band + 1) // count] for band in range(count))
    # The digest is compared reversed. Items of equal size are already sorted by digest, so comparing it
    # forwards would tend to pick the first item of each band.
    taken = sorted(min(band, key=lambda entry: entry[1][::-1])[2] for band in bands)
    new = items.new
    return replace(
        items,
        values=[items.values[at] for at in taken],
        files=[items.files[at] for at in taken] if items.files else [],
        new=new and replace(new, names=[new.names[at] for at in taken], ids=[new.ids[at] for at in taken]),
        sample_of=Population(total, sum(sizes)),
    )
