"""`toolkit embed` on a CPU, each figure beside its peer.

Usage: python -m benchmarks.embedding [PART...], with the parts that PARTS lists.
LAZYSLIDE_PYTHON names the Python of an environment that has LazySlide.
"""

import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from benchmarks.common import SCRATCH, evict, fresh, measure, tiles_in, toolkit
from benchmarks.slides import as_dicom, slide_with

# The engine was tuned on tiles of the other sources.
UNSEEN = {"mpp": 0.2527, "source": "carcinoma"}
VIT_L = "vit_large_patch16_224.augreg_in21k_ft_in1k"  # UNI's shape, with open weights
PEER_BATCH = 8


def embed(inputs, *options):
    out = fresh("features")
    run = toolkit("embed", inputs, "--out", out, "--device", "cpu", *options)
    return run, tiles_in(out)


def show(name, run, tiles):
    rate = tiles / run.seconds
    print(f"{name}: {tiles:,} tiles, {run.seconds:.1f} s, {rate:.1f} tiles/s, {run.peak_gb:.2f} GB")
    sys.stdout.flush()
    return rate


def precisions_used():
    from formats.dataset import Dataset

    return {
        record.details["precision"] for record in Dataset(SCRATCH / "features").records.values()
    }


def peer(slide, **options):
    script = Path(__file__).with_name("lazyslide_peer.py")
    run = measure(os.environ["LAZYSLIDE_PYTHON"], script, slide, json.dumps(options))
    return run, json.loads(run.output.splitlines()[-1])


def lazyslide_settings():
    for batch, workers in [(1, 0), (4, 0), (8, 0), (4, 1)]:
        _, loop = peer(slide_with(80, **UNSEEN), batch_size=batch, num_workers=workers)
        print(f"batch {batch}, {workers} workers: {loop['tiles'] / loop['seconds']:.1f} tiles/s")


def resnet(precision="auto"):
    """LazySlide has the best of its settings above. Its loop's time is scaled from a tenth."""
    run, loop = peer(slide_with(500, **UNSEEN), batch_size=1, num_workers=0)
    show("LazySlide", run, loop["tiles"])
    evict(slide := slide_with(5_000, **UNSEEN))
    ours, tiles = embed(slide, "--precision", precision)
    show(
        f"toolkit in {precisions_used()}, {ours.cpu_seconds / ours.seconds:.2f} cores", ours, tiles
    )
    scaled = run.seconds + loop["seconds"] * (tiles / loop["tiles"] - 1)
    print(f"  {scaled / ours.seconds:.1f}× LazySlide's {tiles / scaled:.1f} tiles/s")


def resnet_int8():
    resnet("int8")


def some_tiles(count):
    from formats.dataset import Dataset

    toolkit("tile", slide_with(2_050, **UNSEEN), "--out", fresh("tiles"), "--max-tiles", count)
    dataset = Dataset(SCRATCH / "tiles")
    return [image for r in dataset.records.values() for p in dataset.tiles(r) for image in p.images]


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def against_timm(encoder, count, rounds=2, default="auto"):
    """Steady rates. Rounds alternate, as a shared machine's speed drifts. timm decodes nothing."""
    import torch

    from toolkit.batch.devices import torch_threads
    from toolkit.embedding.engine import Engine

    tiles, images = some_tiles(max(count, 24)), torch.randn(count, 3, 224, 224)
    model = encoder.module.model.requires_grad_()  # so that autocast casts each weight once

    def plain(batches):
        with torch_threads(None), torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            model(images[:1])
            return timed(lambda: [model(batch) for batch in batches])[0]

    def ours(engine, route):
        return timed(list, engine.embed([(tiles[:count], None)], route=route))[0]

    with ExitStack() as stack:
        routes = []
        for precision in (default, "int8"):
            engine = stack.enter_context(
                Engine(encoder, size=224, device="cpu", precision=precision)
            )
            seconds, route = timed(engine.route_for, tiles[:24])
            routes.append((engine, route))
        print(f"{encoder.architecture}: int8's check takes {seconds:.1f} s a slide")
        for _ in range(rounds):
            theirs = count / plain(images.split(PEER_BATCH))
            rates = {route.precision: count / ours(engine, route) for engine, route in routes}
            shown = (f"{name} {rate:.2f} ({rate / theirs:.2f}×)" for name, rate in rates.items())
            print(f"  tiles/s: timm {theirs:.2f},", ", ".join(shown), flush=True)


def vit_b():
    from toolkit.embedding.registry import load_encoder

    against_timm(load_encoder("hf-hub:google/vit-base-patch16-224"), 48)


def vit_l():
    from toolkit.embedding.registry import load_encoder

    against_timm(load_encoder(f"timm:{VIT_L}"), 32)


def vit_g():
    """H-optimus-0's shape with random weights, for which a probe would say nothing."""
    import torch

    from toolkit.embedding.from_timm import from_preset
    from toolkit.embedding.presets import PRESETS

    with torch.device("meta"):
        encoder = from_preset("h-optimus-0", PRESETS["h-optimus-0"], None)
    noise = 0.02 * torch.randn(2**24)
    for weight in encoder.module.to_empty(device="cpu").parameters():
        weight.copy_(noise[: weight.numel()].view_as(weight))
    against_timm(encoder, 8, rounds=1, default="bf16")


def start():
    """Two tiles. The first start hashes the weights and probes the precision."""
    from huggingface_hub import constants

    options = slide_with(45, **UNSEEN), "--encoder", f"timm:{VIT_L}", "--max-tiles", 2
    with patch.dict(os.environ, HF_HOME=str(fresh("home")), HF_HUB_CACHE=constants.HF_HUB_CACHE):
        show("first start", *embed(*options))
        for _ in range(2):
            print(f"import timm: {measure(sys.executable, '-c', 'import timm').seconds:.1f} s")
            show("later start", *embed(*options))
        show("int8", *embed(*options, "--precision", "int8"))
        show("a full load", *embed(*options[:-1], 32))


def slide_to_bag():
    options = "--encoder", f"timm:{VIT_L}", "--precision", "int8", "--max-tiles", 512
    run, tiles = embed(slide_with(12_000, **UNSEEN), *options)
    show(f"ViT-L in {precisions_used()}", run, tiles)
    bag = toolkit("cluster", SCRATCH / "features", "--out", fresh("bags"))
    print(f"  {run.seconds + bag.seconds:.0f} s to the bag")


def sample():
    """The same sample of a small slide and of a large one."""
    for tiles in (2_050, 12_000):
        show(f"from {tiles:,}", *embed(slide_with(tiles, **UNSEEN), "--max-tiles", 512))


def readers():
    slide = slide_with(500, **UNSEEN)
    for reader in ("tifffile", "cucim", "openslide"):
        show(reader, *embed(slide, "--reader", reader))
    show("DICOM", *embed(as_dicom(slide)))


def predict():
    """One slide, with the demo's run."""
    import toolkit as library

    if not (run := SCRATCH / "demo" / "run").exists():
        toolkit("demo", "--out", run.parent)
    show("embed", *embed(slide := slide_with(500, **UNSEEN)))
    print(f"shell: {toolkit('predict', run, slide, '--out', fresh('p') / 'p.csv').seconds:.1f} s")
    model = library.load_model(run)
    for call in ("first", "second"):
        print(f"Python, {call} call: {timed(model.predict, slide)[0]:.1f} s")


PARTS = (
    *(lazyslide_settings, resnet, resnet_int8, vit_b, vit_l, vit_g, start),
    *(slide_to_bag, sample, readers, predict),
)

if __name__ == "__main__":
    parts = {part.__name__: part for part in PARTS}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
