"""Parity and speed of the embedding engine, beside a plain fp32 DataLoader loop.

It needs only torch, timm and numpy, and draws its own synthetic tiles:

    python -m benchmarks.gpu --random-weights
"""

import argparse
import io
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from toolkit.batch.cpus import cpu_count
from toolkit.batch.devices import choose_devices
from toolkit.embedding.engine import Engine
from toolkit.embedding.from_timm import from_preset
from toolkit.embedding.frozen import synthetic_tiles
from toolkit.embedding.presets import PRESETS
from toolkit.embedding.registry import load_encoder

SHARD = 512


def jpeg_tiles(count):
    """Crops of drawn glass and tissue, as JPEG at the toolkit's settings."""
    rng, sheets, tiles = np.random.default_rng(0), synthetic_tiles(448).numpy(), []
    for number in range(count):
        x, y = rng.integers(0, 224, 2)
        crop = sheets[number % len(sheets), y : y + 224, x : x + 224]
        Image.fromarray(crop).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        tiles.append(file.getvalue())
    return tiles


class PlainTiles(torch.utils.data.Dataset):
    def __init__(self, encoder, tiles, count):
        self.tiles, self.count = tiles, count
        steps = [transforms.ToTensor(), transforms.Normalize(encoder.mean, encoder.std)]
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(Image.open(io.BytesIO(self.tiles[index % len(self.tiles)])))


@torch.no_grad()
def plain_loop(encoder, tiles, count, device):
    """Features, and tiles a second after the first batch."""
    on_gpu = device.type == "cuda"
    loader = torch.utils.data.DataLoader(
        PlainTiles(encoder, tiles, count),
        batch_size=min(256 if on_gpu else 32, max(count // 2, 1)),
        num_workers=cpu_count() * on_gpu,
        pin_memory=on_gpu,
    )
    module, features, times = encoder.module.to(device), [], []
    for images in loader:
        features.append(module(images.to(device, non_blocking=True)).cpu())
        times.append(time.perf_counter())
    encoder.module.cpu()
    return torch.cat(features), (count - len(features[0])) / (times[-1] - times[0])


def engine_rate(engine, tiles, count):
    """From tar files on disk, several slides at once, as in `toolkit embed`."""
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(path := Path(folder, "shard.tar"), "w") as tar:
            for number, tile in enumerate(tiles):
                (member := tarfile.TarInfo(f"{number}.jpg")).size = len(tile)
                tar.addfile(member, io.BytesIO(tile))
        with tarfile.open(path) as tar:
            spans = [slice(m.offset_data, m.offset_data + m.size) for m in tar]

        def embed_slide(shards):
            archives = (path.read_bytes() for _ in range(shards))
            chunks = (([archive[span] for span in spans], None) for archive in archives)
            return sum(len(features) for features, _ in engine.embed(chunks))

        slides = [max(count // len(tiles) // engine.slides_at_once, 1)] * engine.slides_at_once
        start = time.perf_counter()
        with ThreadPoolExecutor(len(slides)) as threads:
            return sum(threads.map(embed_slide, slides)) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="resnet50-trunc")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiles", type=int, default=100_000)
    parser.add_argument(
        "--random-weights", action="store_true", help="seeded, for offline machines"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    name, device = options.encoder, choose_devices(options.device)[0]
    encoder = (
        from_preset(name, PRESETS[name], None) if options.random_weights else load_encoder(name)
    )
    if options.random_weights:  # timm starts residual branches at zero, which would hide faults
        for layer in encoder.module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.4, 0.8)
    tiles = jpeg_tiles(min(SHARD, options.tiles))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, _ = plain_loop(encoder, tiles, len(tiles), device)
    _, plain = plain_loop(encoder, tiles, max(options.tiles // 5, len(tiles)), device)
    print(f"plain fp32 loop on {device}, {cpu_count()} cores: {plain:,.0f} tiles/s")

    holds = True
    for precision, count in {"fp32": options.tiles // 10, "auto": options.tiles}.items():
        with Engine(encoder, size=224, device=options.device, precision=precision) as engine:
            ((features, _),) = engine.embed([(tiles, None)])
            found, rate = torch.from_numpy(features), engine_rate(engine, tiles, count)
        error = ((found - expected).norm(dim=1) / expected.norm(dim=1)).max()
        cosine = torch.cosine_similarity(found, expected).min()
        holds &= bool(error < 1e-4 if precision == "fp32" else cosine >= 0.999)
        print(
            f"{precision} ({engine.precision}, batch {engine.batch}): {rate:,.0f} tiles/s, "
            f"{rate / plain:.1f}× the plain loop; error {error:.1e}, least cosine {cosine:.5f}"
        )
    print("parity holds" if holds else "PARITY FAILS")
    sys.exit(not holds)


if __name__ == "__main__":
    main()
