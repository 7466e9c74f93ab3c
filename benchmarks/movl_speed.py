"""MoVL's training speed beside the plain recipe's: ResNet-18, blood28, batches of 128.

    python -m benchmarks.movl_speed [RUN]
    python -m benchmarks.movl_speed --gradients RUN

Each recipe runs in a process of its own. `plain`, `auto` and `fp32` follow the paper, and `default`
is the default preset. Training starts from a blank probe, where every image is backpropagated. With
RUN, a finished `mix` run on blood28 with `--preset paper`, it also starts from that run's state.
The second form compares the plain and the fast gradients in that state.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import data_folder, measure
from formats.run import read_model
from toolkit import MovlSettings
from toolkit.batch.devices import choose_device
from toolkit.embedding.encoder import Normalise
from toolkit.embedding.registry import load_encoder
from toolkit.models.movl import learner as learner_module
from toolkit.models.movl.adapted import load_adapted
from toolkit.models.movl.backbone import Backbone
from toolkit.models.movl.learner import Examples, Learner
from toolkit.models.movl.losses import joint
from toolkit.models.movl.probe import Probe, blank_probe
from toolkit.models.movl.prompt import Prompt
from toolkit.models.movl.settings import BATCH_SIZE, Preset

EPOCHS, PLAIN_STEPS, FAST_STEPS = MovlSettings().epochs, 2, 4


class Bench:
    def __init__(self, run: str | None) -> None:
        data = np.load(data_folder() / "blood28.npz")
        rows = np.random.default_rng(0).permutation(len(data["train_labels"]))
        self.pixels = data["train_images"][rows]
        self.labels = data["train_labels"][rows, 0].astype(np.int64)
        self.encoder, self.device = load_encoder("resnet18"), choose_device("auto")
        prompt, probe = Prompt("pad", 30, (224, 224)), blank_probe(512, 8)
        if run:
            adapted = load_adapted(read_model(Path(run)), Path(run))
            prompt.load_state_dict({"values": adapted.prompt.values})
            probe.load_state_dict(adapted.probe.state_dict())
        self.prompt: Prompt = prompt.to(self.device)
        self.probe: Probe = probe.to(self.device)

    def plain_backward(self, rows: np.ndarray) -> None:
        """fp32, the whole batch at once, and the plain image through the backbone at every step."""
        pixels = (
            torch.from_numpy(self.pixels[rows]).to(self.device).permute(0, 3, 1, 2).contiguous()
        )
        network = self.encoder.module.to(self.device)
        normalise = Normalise(self.encoder).to(self.device)
        with torch.no_grad():
            reference = self.probe(network(normalise(pixels)))
        normalise.size = self.prompt.image_size
        logits = self.probe(network(self.prompt(normalise(pixels))))
        labels = torch.from_numpy(self.labels[rows]).to(self.device)
        joint(logits, reference, labels, 1.0).mean().backward()

    def fast_backward(
        self, runner: Backbone, count: int, preset: Preset = "paper"
    ) -> Callable[[np.ndarray], object]:
        read = self.pixels.__getitem__
        plain = torch.cat(list(runner.features(read, np.arange(count), None))).cpu().numpy()
        learner = Learner(runner, self.probe, MovlSettings(preset=preset))
        if preset == "paper":
            learner.prompt = self.prompt
        data, random = Examples(read, self.labels, plain), np.random.default_rng(0)
        return lambda rows: learner.backward("mix", data, rows, random)

    def seconds_per_image(self, backward: Callable[[np.ndarray], object], steps: int) -> float:
        optimiser = torch.optim.AdamW([self.prompt.values, *self.probe.parameters()], 1e-3)
        backward(np.arange(16))
        start = time.perf_counter()
        for rows in np.arange(steps * BATCH_SIZE).reshape(steps, -1):
            optimiser.zero_grad()
            backward(rows)
            optimiser.step()
        self.prompt.values.cpu()  # waits for a GPU
        return (time.perf_counter() - start) / (steps * BATCH_SIZE)

    def images_per_second(self, recipe: str) -> float:
        """The fast path is charged its share of the one pass over the plain images."""
        if recipe == "plain":
            return 1 / self.seconds_per_image(self.plain_backward, PLAIN_STEPS)
        preset, precision = ("default", "auto") if recipe == "default" else ("paper", recipe)
        with Backbone(self.encoder, self.device, precision) as runner:
            start, count = time.perf_counter(), FAST_STEPS * BATCH_SIZE
            backward = self.fast_backward(runner, count, preset)
            share = (time.perf_counter() - start) / count / EPOCHS
            return 1 / (share + self.seconds_per_image(backward, FAST_STEPS))

    def compare_gradients(self) -> None:
        rows = np.arange(BATCH_SIZE)
        self.plain_backward(rows)
        found: dict[str, Tensor] = {"plain": self.prompt.values.grad}
        for name, precision, threshold in (
            ("fp32", "fp32", 1e-30),
            ("default", "auto", learner_module.SAMPLING_THRESHOLD),
            ("default, without importance sampling", "auto", 1e-30),
        ):
            learner_module.SAMPLING_THRESHOLD = threshold
            with Backbone(self.encoder, self.device, precision) as runner:
                self.fast_backward(runner, BATCH_SIZE)(rows)
            found[name] = self.prompt.values.grad
            cosine = torch.cosine_similarity(found[name], found["plain"], 0)
            print(f"The prompt's gradient, {name}: cosine {cosine:.5f} with the plain recipe's")


def main() -> None:
    match sys.argv[1:]:
        case ["--time", recipe, *run]:
            print(Bench(*run or [None]).images_per_second(recipe))
        case ["--gradients", run]:
            Bench(run).compare_gradients()
        case run:
            for recipe in [
                ["plain"],
                ["auto"],
                ["default"],
                ["fp32"],
                *([["auto", *run]] if run else []),
            ]:
                done = measure(sys.executable, "-m", "benchmarks.movl_speed", "--time", *recipe)
                print(
                    f"{' '.join(recipe)}: {float(done.output):.1f} images/s, {done.peak_gb:.2f} GB"
                )


if __name__ == "__main__":
    main()
