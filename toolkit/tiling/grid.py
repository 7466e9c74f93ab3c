"""Where to cut: pure geometry, in the pixels of the level that is read."""

from collections.abc import Iterator

import numpy as np

from formats.tensors import Array
from toolkit.slides.slide import Box

RUN = 16  # tiles read in one go; also the width of a band, whose rows share stored tiles


def starts(first: int, length: int, extent: int, stride: int) -> Array:
    """The positions along one axis of the tiles that lie wholly inside."""
    return np.arange(first, first + length - extent + 1, stride)


def coverage(mask: Array, xs: Array, ys: Array, extent: float) -> Array:
    """The exact share of each tile (rows × columns) that a mask covers, in the mask's pixels."""

    def integrate(values: Array, lows: Array) -> Array:
        """Sum rows from each `low` to `low + extent`, counting parts of rows."""
        totals = np.zeros((len(values) + 1, values.shape[1]), np.float32)
        np.cumsum(values, axis=0, out=totals[1:])
        edges = np.clip([lows, lows + extent], 0, len(values))
        rows = np.minimum(edges.astype(int), len(values) - 1)
        low, high = totals[rows] + (edges - rows)[..., None] * values[rows]
        return np.asarray((high - low) / extent)

    return integrate(integrate(mask, ys).T, xs).T


def spread_sample(cells: Array, count: int, seed: int) -> Array:
    """`count` of the (column, row) cells: one from each equal stretch of a Z-order curve."""
    if len(cells) <= count:
        return cells
    bits = np.arange(20)
    codes = ((cells[:, :, None] >> bits & 1) << np.stack([2 * bits, 2 * bits + 1])).sum((1, 2))
    edges = np.arange(count + 1) * len(cells) // count
    picks = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    return np.asarray(cells[np.argsort(codes)[picks]])


def reading_order(cells: Array, *, in_strips: bool) -> Array:
    """Row by row inside narrow bands, so that a small cache decodes each stored tile once."""
    columns, rows = cells.T
    bands = np.zeros_like(columns) if in_strips else columns // RUN
    return cells[np.lexsort((columns, rows, bands))]


def runs(corners: Array, extent: int) -> Iterator[tuple[Box, list[int]]]:
    """Boxes that each cover neighbouring tiles of a row, with those tiles' x positions."""
    row: list[int] = []
    top = 0
    for x, y in corners.tolist():
        if row and (y != top or not 0 < x - row[-1] <= extent or len(row) == RUN):
            yield Box(row[0], top, row[-1] + extent - row[0], extent), row
            row = []
        row.append(x)
        top = y
    if row:
        yield Box(row[0], top, row[-1] + extent - row[0], extent), row
