"""The tissue benchmark's slides: real pictures, their model-labelled regions, and variations.

tissue_regions.json gives each source picture's part (development or held-out), its scale, and
boxes of (left, top, right, bottom) in its pixels after shrinking by `shrink`.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

TISSUE = (
    "dense",
    "pale counterstain",
    "negative IHC",
    "fat",
    "lung",
    "mucin",
    "needle biopsy",
    "microarray",
    "edge to edge",
)
GLASS = ("glass", "grey or striped glass")
ARTEFACTS = ("pen", "coverslip edge")
KINDS = TISSUE + GLASS + ARTEFACTS
SOURCES = json.loads(Path(__file__).with_name("tissue_regions.json").read_bytes())
HAEMATOXYLIN = np.array([1.15, 1.1, 0.7])  # relative absorbance of red, green and blue


@dataclass(frozen=True)
class Case:
    """`labels` holds 1 + the kind's place in KINDS, and 0 where nothing is claimed."""

    name: str
    pixels: np.ndarray
    mpp: float
    labels: np.ndarray


def code(kind: str) -> int:
    return KINDS.index(kind) + 1


def load(data: Path, name: str) -> Case:
    source, path = SOURCES[name], data / name
    shrink = source.get("shrink", 1)
    if name.startswith("slides/"):
        pixels = tifffile.imread(path, key=0)
        size = [side // shrink for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    else:
        pixels = np.asarray(Image.open(path).convert("RGB"))
    labels = np.zeros(pixels.shape[:2], np.uint8)
    for kind, boxes in source["boxes"].items():
        for left, top, right, bottom in boxes:
            labels[top:bottom, left:right] = code(kind)
    if "pen_mask" in source:
        labels[np.asarray(Image.open(data / source["pen_mask"]))] = code("pen")
    return Case(path.name.split(".")[0], pixels, source["mpp"] * shrink, labels)


def cases(data: Path, part: str) -> Iterator[Case]:
    for name, source in SOURCES.items():
        if source["part"] == part:
            case = load(data, name)
            for picture in (case, *_derived(case, source["boxes"])):
                yield from variations(picture)


def variations(case: Case) -> Iterator[Case]:
    def varied(name, pixels, relabel=None, **more):
        table = np.arange(256, dtype=np.uint8)
        for old, new in (relabel or {}).items():
            table[code(old)] = code(new) if new else 0
        labels = more.pop("labels", case.labels)
        return replace(
            case, name=f"{case.name}@{name}", pixels=pixels, labels=table[labels], **more
        )

    yield varied("original", case.pixels)
    # Restaining would recolour pens and coverslips too, so these do not score them.
    stain_only = dict.fromkeys(ARTEFACTS)
    grey = np.full((3, 3), 1 / 3)
    stains = {"weak": np.eye(3) / 2, "strong": np.eye(3) * 1.5, "grey": grey}
    stains |= {"blue": np.eye(3)[[1, 0, 2]], "brown": np.eye(3)[[0, 2, 1]]}
    for name, matrix in stains.items():
        yield varied(name, _restained(case, matrix), stain_only)
    # At these strengths fat and what was already pale fall below one grey level.
    too_faint = dict.fromkeys(("fat", "mucin", "pale counterstain"))
    for strength in (0.25, 0.12):
        pixels = _restained(case, strength * HAEMATOXYLIN[:, None] * grey)
        yield varied(f"pale{strength}", pixels, stain_only | too_faint | {"dense": KINDS[1]})
    on_white = _lit(replace(case, pixels=pixels), 257 / _glass(case))
    yield varied("pale-on-white", on_white, stain_only | too_faint | {"dense": KINDS[1]})
    yield varied("on-white", _lit(case, 257 / _glass(case)), stain_only)
    yield varied("warm", _lit(case, np.array([1, 0.96, 0.89])))
    yield varied("cool", _lit(case, np.array([0.9, 0.97, 1])))
    across = np.arange(case.pixels.shape[1])[:, None] * case.mpp
    stripes = 0.8 * (1 - 0.04 * (across % 1000 / 500 - 1) ** 2)
    yield varied("striped", _lit(case, stripes), {"glass": "grey or striped glass"})
    yield varied("smaller", case.pixels, mpp=case.mpp * 0.6)
    size = [side * 2 // 3 for side in case.labels.shape[::-1]]
    yield varied(
        "coarser",
        cv2.resize(case.pixels, size, interpolation=cv2.INTER_AREA),
        labels=cv2.resize(case.labels, size, interpolation=cv2.INTER_NEAREST_EXACT),
        mpp=case.mpp * 1.5,
    )


def _glass(case: Case) -> np.ndarray:
    glass = case.pixels[np.isin(case.labels, [code(kind) for kind in GLASS])]
    scanned = glass[glass.min(1) < 255]
    if len(scanned):
        return np.median(scanned, axis=0)
    return np.percentile(case.pixels[::3, ::3], 99.5, axis=(0, 1))


def _finished(case: Case, pixels: np.ndarray) -> np.ndarray:
    """With a little sensor noise, and with the scanner's white filling as it was."""
    noise = np.random.default_rng(0).standard_normal(pixels.shape[:2], np.float32)
    result = cv2.convertScaleAbs(pixels + 0.5 * noise[..., None])
    return cv2.copyTo(case.pixels, cv2.inRange(case.pixels, (255,) * 3, (255,) * 3), result)


def _restained(case: Case, matrix: np.ndarray) -> np.ndarray:
    """Mix the channels' optical densities (Beer–Lambert)."""
    glass = _glass(case).astype(np.float32)
    density = cv2.log(np.maximum(case.pixels, 4) / glass)
    return _finished(case, cv2.exp(cv2.transform(density, matrix)) * glass)


def _lit(case: Case, gain: np.ndarray) -> np.ndarray:
    return _finished(case, case.pixels * gain.astype(np.float32))


def _derived(case: Case, boxes: dict) -> Iterator[Case]:
    """Kinds of which there is no real picture, made from the source's first box of tissue."""
    kind = next((kind for kind in ("negative IHC", "dense") if kind in boxes), None)
    if kind is None:
        return
    left, top, right, bottom = boxes[kind][0]
    patch, mpp = case.pixels[top:bottom, left:right], case.mpp
    if mpp > 25:
        return
    if mpp < 2:
        patch, mpp = cv2.resize(patch, None, None, mpp / 2, mpp / 2, cv2.INTER_AREA), 2
    side = round(min(6000 / mpp, 2000))
    padding = [(0, max(side - length, 0)) for length in patch.shape[:2]]
    tissue = np.pad(patch, [*padding, (0, 0)], "symmetric")[:side, :side]
    whole = np.full((side, side), code("edge to edge"), np.uint8)
    yield Case(f"{case.name}+whole", tissue, mpp, whole)

    glass = np.broadcast_to(_glass(case), tissue.shape).astype(np.uint8)
    rows, columns = np.mgrid[:side, :side] * mpp
    length = side * mpp

    def on_glass(name, pixels, inside, kind):
        """`inside` is the distance in microns from the tissue's border, negative on glass."""
        labels = np.select([inside > 30, inside < -200], [code(kind), code("glass")])
        picture = np.where(inside[..., None] > 0, pixels, glass)
        return Case(f"{case.name}+{name}", picture, mpp, labels.astype(np.uint8))

    axis = 0.3 * length + 0.4 * columns + 200 * np.sin(columns / 700)
    yield on_glass("needle", tissue, 300 - np.abs(rows - axis), "needle biopsy")
    cores = 300 - np.hypot(rows % 1300 - 650, columns % 1300 - 650)
    yield on_glass("cores", tissue, cores, "microarray")

    # A smooth, faintly blue pool, with a rim of tissue on one side only.
    inside = 0.35 * length - np.hypot(rows - length / 2, columns - length / 2)
    wisps = cv2.resize(np.random.default_rng(1).random((12, 40)), (side, side))
    pool = (glass * np.exp(-(0.04 + 0.05 * wisps[..., None]) * HAEMATOXYLIN)).astype(np.uint8)
    rim = (inside < 300) & (columns < length / 2)
    mucin = on_glass("mucin", np.where(rim[..., None], tissue, pool), inside, "mucin")
    mucin.labels[rim & (inside > 0)] = 0
    yield mucin
