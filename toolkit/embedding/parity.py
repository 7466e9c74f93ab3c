"""Whether the engine, under concurrent load, gives each tile the features that plain torch does.

`doctor` and the GPU check share this. It needs no download: tiles and weights are synthetic.
"""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from toolkit.batch.devices import torch_flags
from toolkit.embedding.encoder import Encoder, Normalise
from toolkit.embedding.engine import Engine
from toolkit.embedding.from_timm import from_preset
from toolkit.embedding.presets import PRESETS, Preset

SIZE = 224
MAX_FP32_ERROR, MIN_COSINE = 1e-4, 0.999
PRECISIONS = ("fp32", "auto")


@dataclass(frozen=True, kw_only=True)
class Load:
    """`tiles` are drawn from `distinct` ones, at each precision. fp32 is slow, and gets half."""

    small_encoders: tuple[str, str]
    distinct: int
    tiles: int


GPU_LOAD = Load(small_encoders=("resnet50-trunc", "vit_small_patch16_224"), distinct=64, tiles=6144)
CPU_LOAD = Load(small_encoders=("resnet18", "vit_tiny_patch16_224"), distinct=8, tiles=16)


@dataclass(frozen=True, kw_only=True)
class Parity:
    """A tile is `misplaced` if its features are nearer to another tile's than to its own."""

    precision: str
    tiles: int
    misplaced: int
    largest_error: float
    least_cosine: float

    @property
    def holds(self) -> bool:
        if self.precision == "fp32":
            return not self.misplaced and self.largest_error <= MAX_FP32_ERROR
        return not self.misplaced and self.least_cosine >= MIN_COSINE

    def __str__(self) -> str:
        return (
            f"{self.precision}: {self.misplaced} of {self.tiles:,} tiles misplaced, "
            f"largest error {self.largest_error:.1e}, least cosine {self.least_cosine:.5f}"
        )


def seeded_encoder(name: str) -> Encoder:
    """A preset or a timm architecture, with random weights in which every layer counts."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = from_preset(name, PRESETS.get(name) or Preset(architecture=name), None)
        # timm starts residual branches at or near zero, where all tiles get the same features.
        for layer in encoder.module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight.uniform_(0.4, 0.8)
            elif isinstance(scale := getattr(layer, "gamma", None), Tensor):
                scale.uniform_(0.2, 0.6)
    return encoder


def distinct_tiles(count: int) -> list[bytes]:
    """Noisy blobs as JPEG. No two tiles share their colours, so no two can pass for each other."""
    random, tiles = np.random.default_rng(0), []
    steps = int(np.ceil(count ** (1 / 3)))
    for cell in random.permutation(steps**3)[:count]:
        colour = 30 + 195 * (np.array(np.unravel_index(cell, (steps,) * 3)) + 0.5) / steps
        side = random.integers(4, 57)
        blobs = np.clip(colour + random.normal(0, 35, (side, side, 3)), 0, 255).astype(np.uint8)
        smooth = np.asarray(Image.fromarray(blobs).resize((SIZE, SIZE), Image.Resampling.BICUBIC))
        pixels = np.clip(smooth + random.normal(0, 6, (SIZE, SIZE, 1)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        tiles.append(file.getvalue())
    return tiles


def plain_input(encoder: Encoder, tiles: Sequence[bytes]) -> Tensor:
    pixels = np.stack([np.asarray(Image.open(io.BytesIO(tile))) for tile in tiles])
    return Normalise(encoder).forward(torch.from_numpy(pixels).permute(0, 3, 1, 2))


class Reference:
    """Tiles, and their features by Pillow and the plain module in fp32, on the CPU."""

    def __init__(self, encoder: Encoder, load: Load) -> None:
        self.encoder, self.tiles, self._count = encoder, distinct_tiles(load.distinct), load.tiles
        with torch.no_grad(), torch_flags():
            batches = plain_input(encoder, self.tiles).split(16)
            self.features = torch.cat([encoder.module(batch) for batch in batches])

    def check(self, device: str, precision: str) -> Parity:
        count = self._count // 2 if precision == "fp32" else self._count
        with Engine(self.encoder, size=SIZE, device=device, precision=precision) as engine:
            return _under_load(engine, self.tiles, self.features, count)


def _under_load(engine: Engine, tiles: Sequence[bytes], expected: Tensor, count: int) -> Parity:
    """Embed about `count` tiles, as several slides at once, and judge every one of them."""

    def embed_slide(seed: int) -> tuple[Tensor, Tensor]:
        random = np.random.default_rng(seed)
        order = random.permutation(np.arange(max(count // slides, 2)) + seed) % len(tiles)
        # Uneven chunks leave batches part full, with an earlier batch's tiles behind them.
        cuts = np.sort(random.integers(1, len(order), 1 + len(order) // (4 * engine.batch)))
        chunks = (([tiles[at] for at in part], None) for part in np.split(order, cuts))
        found = np.concatenate([features for features, _ in engine.embed(chunks)])
        return torch.from_numpy(found), torch.from_numpy(order)

    slides = engine.slides_at_once
    with ThreadPoolExecutor(slides) as threads:
        features, orders = zip(*threads.map(embed_slide, range(slides)), strict=True)
    return compare(torch.cat(features), expected, torch.cat(orders), engine.precision)


def compare(found: Tensor, expected: Tensor, order: Tensor, precision: str) -> Parity:
    """`found[i]` should equal `expected[order[i]]`."""
    centre, own = expected.mean(0), expected[order]
    nearest = torch.cdist(found - centre, expected - centre).argmin(1)
    return Parity(
        precision=precision,
        tiles=len(order),
        misplaced=int((nearest != order).sum()),
        largest_error=float(((found - own).norm(dim=1) / own.norm(dim=1)).max()),
        least_cosine=float(torch.cosine_similarity(found, own).min()),
    )
