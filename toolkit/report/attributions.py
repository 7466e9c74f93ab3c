"""What speaks for a prediction on one slide: a value for each tile, and for each prototype."""

from dataclasses import dataclass

import numpy as np

from formats.records import Record
from formats.tensors import Array
from toolkit.report.maps import Placement

#: A region is a tile with one more on each side.
REGION_TILES = 3


@dataclass(frozen=True)
class Prototypes:
    """`contributions` is prototypes × outputs, with a row for each exemplar after them.

    `assignments` is each tile's prototype, and `nearest` each prototype's tiles, padded with −1.
    """

    counts: Array
    contributions: Array
    assignments: Array | None = None
    nearest: Array | None = None


@dataclass(frozen=True)
class TileValues:
    """`values` is tiles × outputs. Without `single`, a tile has its prototype's value.

    Values are `noisy` if the model learnt from whole slides, and never saw a tile's label.
    """

    tiles: Placement
    values: Array
    single: bool = True
    noisy: bool = False


@dataclass(frozen=True)
class Attribution:
    """`scale` has four values for each output: full blue, the two ends of clear, and full orange.

    `measure` goes before an output's name, as in "probability of". The tiles may be `sampled`.
    """

    record: Record
    measure: str
    scale: Array
    prototypes: Prototypes
    map: TileValues | None
    sampled: bool = False


def strengths(values: Array, limits: Array) -> Array:
    """From −1 to 1, on one output's scale."""
    return np.asarray(np.interp(values, limits, (-1, 0, 0, 1)))


def smoothed(tiles: Placement, values: Array, full_colour: float) -> Array:
    """Half a tile's own value, and a sixteenth of each of its eight neighbours'.

    It stands in for any neighbour that it lacks. A tile of `full_colour` is never lowered.
    """
    from scipy.spatial import KDTree  # slow to import, and most calls of `predict` draw no map

    reach = tiles.extent * REGION_TILES / 2
    tree = KDTree(tiles.coords)
    near = tree.query(tiles.coords, REGION_TILES**2, p=np.inf, distance_upper_bound=reach)[1][:, 1:]
    near = np.where(near < len(values), near, np.arange(len(values))[:, None])
    mixed = (values + values[near].mean(axis=1)) / 2
    return np.asarray(np.where(values >= full_colour, np.maximum(values, mixed), mixed))


def top_regions(tiles: Placement, values: Array, count: int) -> list[int]:
    """The highest tiles, of which none lies in the region of a higher one."""
    left, chosen = values.astype(np.float64), list[int]()
    while len(chosen) < count and np.isfinite(left).any():
        chosen.append(int(left.argmax()))
        left[region_of(tiles, chosen[-1])] = -np.inf
    return chosen


def region_of(tiles: Placement, centre: int) -> Array:
    """Which tiles lie in the region around one."""
    distances = np.abs(tiles.coords - tiles.coords[centre]).max(axis=1)
    return np.asarray(distances < tiles.extent * REGION_TILES / 2)
