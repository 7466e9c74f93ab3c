"""Time per training epoch on synthetic features of width 1024.

python -m benchmarks.epoch_speed

Each network runs on the threads that `train` gives it, with its slides already in memory. The slow
ones are timed on fewer slides, and every time is given per slide.
"""

import statistics
import time

import msgspec
import numpy as np
import torch

from formats.model import ModelMetadata
from formats.recipe import Clustering, Imported, Recipe
from toolkit.batch.devices import torch_threads
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.fit import Trainer, TrainingSet
from toolkit.models.mil.heads import settings_for
from toolkit.models.mil.settings import Settings

DIM, TILES, K = 1024, 10_000, 8
# Name: settings, vectors a slide, slides, threads.
CASES = {
    "ProtoMixer": (settings_for("protomixer"), K, 720, 1),
    "ProtoMixer, paper preset": (settings_for("protomixer", "paper"), K, 6, None),
    "Attention MIL, every tile": (settings_for("abmil"), TILES, 12, None),
    "The same, without augmentation": (settings_for("abmil", augment=False), TILES, 12, None),
}


def seconds_per_slide(settings: Settings, vectors: int, slides: int, threads: int | None) -> float:
    imported = Imported(encoder="synthetic", dim=DIM, origin="benchmark")
    recipe = Recipe(imported=imported, clustering=Clustering(k=K))
    fields = msgspec.to_builtins(settings)
    metadata = ModelMetadata(
        model="benchmark", classes=("a", "b", "c"), recipe=recipe, settings=fields
    )
    bags = [Instances(torch.randn(vectors, DIM), torch.ones(vectors)) for _ in range(slides)]
    data = TrainingSet(bags.__getitem__, np.arange(slides) % 3, np.zeros(slides, np.int64))
    with torch_threads(threads):
        trainer, times = Trainer(metadata, data, torch.device("cpu")), []
        for epoch in range(4):
            start = time.perf_counter()
            trainer.run_epoch(epoch)
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / slides


if __name__ == "__main__":
    results = {name: seconds_per_slide(*case) for name, case in CASES.items()}
    for name, seconds in results.items():
        print(
            f"| {name} | {seconds * 1e3:.3f} ms a slide | {seconds / results['ProtoMixer']:.0f}× |"
        )
