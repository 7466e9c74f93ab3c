"""Writing a pack, a bag at a time."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from formats import envelope
from formats.bag import Bag
from formats.envelope import Outgoing, Seal
from formats.errors import Refused
from formats.pack import LARGE_TENSORS, MAX_PACK_BYTES, Entry, Index, bag_checksum
from formats.tensors import Array


def write_pack(
    path: Path,
    index: Index,
    bags: Sequence[Bag],
    *,
    load: Callable[[Entry], Bag] | None = None,
    seal: Seal | None = None,
) -> None:
    """Write an index and its bags.

    With `load`, `bags` need only their counts and spread: the rest is loaded as it is written.
    """
    document = msgspec.json.encode(index)
    try:
        msgspec.json.decode(document, type=Index)
    except msgspec.ValidationError as error:
        raise Refused(
            f"{path} cannot be written: {error}. Shorten or simplify that name."
        ) from error
    rows, dim = sum(entry.rows for entry in index.slides), index.recipe.dim or 0
    exemplar_rows = sum(entry.exemplar_rows for entry in index.slides)
    if 4 * dim * (rows + exemplar_rows) + 12 * rows + len(document) > 0.999 * MAX_PACK_BYTES:
        raise Refused(f"{path} would be past the limit of 16 GiB for a pack. Send it in parts.")

    def pieces(name: str) -> Iterator[Array]:
        for entry, given in zip(index.slides, bags, strict=True):
            bag = load(entry) if load else given
            if bag_checksum(bag) != entry.sha256:
                raise Refused(f"The bags changed while {path} was written. Pack them again.")
            if (piece := getattr(bag, name)) is not None:
                yield piece

    parts = {
        "counts": Outgoing(np.dtype(np.int64), (rows,), (bag.counts for bag in bags)),
        "spread": Outgoing(np.dtype(np.float32), (rows,), (bag.spread for bag in bags)),
        "index": Outgoing.of(np.frombuffer(document, np.uint8)),
    }
    for name, count in zip(LARGE_TENSORS, (rows, exemplar_rows), strict=True):
        if count:
            parts[name] = Outgoing(np.dtype(np.float32), (count, dim), pieces(name))
    envelope.write(path, "pack", parts, seal or Seal())
