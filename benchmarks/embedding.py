"""`toolkit embed` on a CPU, beside LazySlide, open_clip and the CPU's own limit.

Usage: python -m benchmarks.embedding [lazyslide] [steady] [clip] [small] [memory] [growth]
LAZYSLIDE_PYTHON names the Python of an environment that has LazySlide.
"""

import json
import os
import sys
import time
from pathlib import Path

from benchmarks.common import SCRATCH, evict, fresh, measure, tiles_in, toolkit
from benchmarks.slides import slide_with

# The engine was tuned on tiles of the other sources.
UNSEEN = {"mpp": 0.2527, "source": "carcinoma"}


def embed(inputs, *options):
    out = fresh("features")
    run = toolkit("embed", inputs, "--out", out, "--device", "cpu", *options)
    return run, tiles_in(out)


def show(name, run, tiles):
    rate = tiles / run.seconds
    print(f"{name}: {tiles:,} tiles, {run.seconds:.1f} s, {rate:.1f} tiles/s, {run.peak_gb:.2f} GB")
    sys.stdout.flush()
    return rate


def peer(slide, **options):
    script = Path(__file__).with_name("lazyslide_peer.py")
    run = measure(os.environ["LAZYSLIDE_PYTHON"], script, slide, json.dumps(options))
    return run, json.loads(run.output.splitlines()[-1])


def lazyslide():
    trials = [{"batch_size": b, "num_workers": w} for b, w in [(1, 0), (4, 0), (8, 0), (4, 1)]]
    rates = []
    for options in trials:
        _, loop = peer(slide_with(80, **UNSEEN), **options)
        rates.append(loop["tiles"] / loop["seconds"])
        print(f"LazySlide {options}: {rates[-1]:.1f} tiles/s in its loop", flush=True)
    best = trials[rates.index(max(rates))]

    slide, large = slide_with(2_050, **UNSEEN), slide_with(20_000, **UNSEEN)
    ours = show("toolkit", *embed(slide))
    for options in ({}, best):
        run, loop = peer(slide, **options)
        print(
            f"  toolkit is {ours / show(f'LazySlide {options}', run, loop['tiles']):.1f}× as fast"
        )
    evict(large)
    cold, tiles = embed(large)
    show("toolkit, cold cache", cold, tiles)
    scaled = run.seconds + loop["seconds"] * (tiles / loop["tiles"] - 1)
    print(f"  {scaled / cold.seconds:.1f}× LazySlide's best, scaled to {scaled:.0f} s")


def some_tiles(count):
    from formats.dataset import Dataset

    toolkit("tile", slide_with(2_050, **UNSEEN), "--out", fresh("tiles"), "--max-tiles", count)
    dataset = Dataset(SCRATCH / "tiles")
    return [image for r in dataset.records.values() for p in dataset.tiles(r) for image in p.images]


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def steady():
    """Rounds alternate, as a shared machine's speed drifts."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from toolkit.embedding.engine import Engine
    from toolkit.embedding.frozen import DTYPES
    from toolkit.embedding.registry import load_encoder

    encoder, tiles = load_encoder("resnet50-trunc"), some_tiles(400)
    with FlopCounterMode(display=False) as counter:
        encoder.module(torch.zeros(1, 3, 224, 224))
    for _ in range(3):
        with Engine(encoder, size=224, device="cpu") as engine:
            list(engine.embed([(tiles[:16], None)]))
            rate = len(tiles) / timed(list, engine.embed([(tiles, None)]))[0]
        matrix = torch.randn(4096, 4096).to(DTYPES[engine.precision])
        limit = 2 * 4096**3 / min(timed(torch.mm, matrix, matrix)[0] for _ in range(6))
        share = rate * counter.get_total_flops() / limit
        print(f"{engine.precision}: {rate:.0f} tiles/s, {share:.0%} of {limit / 1e9:.0f} GFLOP/s")


def clip():
    import io

    import open_clip
    import torch
    from PIL import Image

    from toolkit.embedding.engine import Engine
    from toolkit.embedding.registry import load_encoder

    tiles = some_tiles(384)
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")

    @torch.no_grad()
    def plain():
        batches = (tiles[i : i + 32] for i in range(0, len(tiles), 32))
        images = ([transform(Image.open(io.BytesIO(t))) for t in batch] for batch in batches)
        return torch.cat([model.eval().encode_image(torch.stack(batch)) for batch in images])

    theirs, expected = timed(plain)
    with Engine(load_encoder("clip-vit-b32"), size=224, device="cpu") as engine:
        ours, ((features, _),) = timed(list, engine.embed([(tiles, None)]))
    cosine = torch.cosine_similarity(torch.from_numpy(features), expected).min()
    rates = f"{len(tiles) / ours:.0f} against {len(tiles) / theirs:.0f} tiles/s"
    print(f"CLIP ViT-B/32: {rates}, {theirs / ours:.1f}×, least cosine {cosine:.5f}")


def small():
    slide, folder = slide_with(20, **UNSEEN), fresh("many")
    folder.mkdir()
    for number in range(200):
        (folder / f"{number}.svs").symlink_to(slide)
    show("one small slide", *embed(slide_with(45, **UNSEEN)))
    show("the same in fp32", *embed(slide_with(45, **UNSEEN), "--precision", "fp32"))
    run, tiles = embed(folder)
    many = show("200 small slides", run, tiles)
    large = embed(slide_with(tiles, **UNSEEN))
    print(f"  {many / show('as many tiles in one slide', *large):.0%} of its rate")


def memory():
    show("one slide", *embed(slide_with(100_000, 0.499, source="carcinoma")))


def growth():
    """`memory` in a tenth of the time: the network sees each tile shrunk to 48 pixels."""
    script = (
        "import dataclasses, pathlib, sys, toolkit;"
        "from toolkit.embedding.registry import load_encoder;"
        "small = dataclasses.replace(load_encoder('resnet50-trunc'), size=(48, 48));"
        "slide, out = map(pathlib.Path, sys.argv[1:]);"
        "toolkit.embed([slide], out, encoder=small, device='cpu')"
    )
    slide, out = slide_with(100_000, 0.499, source="carcinoma"), fresh("features")
    show("one slide", measure(sys.executable, "-c", script, slide, out), tiles_in(out))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (lazyslide, steady, clip, small, memory, growth)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
