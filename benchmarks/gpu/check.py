"""Checks parity under concurrent load, training and speed. Exits with 1 if a check fails.

Tiles are synthetic. So are the weights, unless --encoder names an encoder to load.
"""

import argparse
import gc
import logging
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from benchmarks.gpu import fp8, speed, training
from formats.errors import Refused
from toolkit.batch.cpus import cpu_count
from toolkit.batch.devices import choose_device
from toolkit.embedding import parity
from toolkit.embedding.engine import Engine
from toolkit.embedding.registry import load_encoder
from toolkit.embedding.vit import is_plain_vit

PARTS = ("parity", "training", "speed", "fp8")
COMPILE_BEFORE_SECONDS = 420


@dataclass(frozen=True, kw_only=True)
class Size:
    encoders: tuple[str, ...]
    load: parity.Load
    batch: int  # of the plain loop
    seconds: float  # for each rate


GPU_SIZE = Size(encoders=("resnet50-trunc", "uni"), load=parity.GPU_LOAD, batch=256, seconds=8)
CPU_SIZE = Size(encoders=parity.CPU_LOAD.small_encoders, load=parity.CPU_LOAD, batch=2, seconds=0.1)


class Report:
    """Prints each line as it comes, so that a run that is cut off still tells what it found."""

    def __init__(self):
        self.start, self.failures = time.monotonic(), 0

    @property
    def seconds(self):
        return time.monotonic() - self.start

    def add(self, subject, text, holds=None):
        self.failures += holds is False
        mark = {True: "ok", False: "FAIL", None: ""}[holds]
        print(f"{self.seconds:4.0f} s  {mark:5}{subject}: {text}", flush=True)

    @contextmanager
    def attempt(self, subject, required=True):
        """An error costs one check, and not those after it."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.add(
                subject, f"{type(error).__name__}: {error!s:.300}", False if required else None
            )
        if torch.cuda.is_initialized():
            gc.collect()  # the next check needs the GPU's memory


class Subject:
    """An encoder with its tiles and their right features."""

    def __init__(self, name, seeded, device, size, report):
        self.encoder = parity.seeded_encoder(name) if seeded else load_encoder(name)
        self.name = f"{name} ({'random' if seeded else 'real'} weights)"
        self.device, self.size, self.report = device, size, report
        self.reference = parity.Reference(self.encoder, size.load)
        self.tiles = self.reference.tiles

    def check_parity(self, asked):
        """On every GPU that `asked` stands for."""
        for precision in parity.PRECISIONS:
            subject = f"parity, {self.name}"
            with self.report.attempt(subject):
                found = self.reference.check(asked, precision)
                self.report.add(subject, found, found.holds)

    def measure_speed(self):
        subject, size = f"speed, {self.name}", self.size
        with self.report.attempt(subject):
            with Engine(self.encoder, size=parity.SIZE, device=str(self.device)) as engine:
                speed.engine_rate(engine, self.tiles, 0)  # the decoder is chosen
                ours = speed.engine_rate(engine, self.tiles, size.seconds)
            text = f"{ours:,.0f} tiles/s in {engine.precision} at batch {engine.batch}"
            batch = min(size.batch, engine.batch)
            del engine
            plain = speed.plain_loop_rate(
                self.encoder, self.tiles, self.device, batch, size.seconds
            )
            loop = "fp16" if self.device.type == "cuda" else "fp32"
            self.report.add(
                subject, f"{text}, {ours / plain:.2f}× a plain {loop} loop's {plain:,.0f}"
            )

    def try_fp8(self):
        def may_compile():
            return self.report.seconds < COMPILE_BEFORE_SECONDS

        subject, size = f"FP8 trial, {self.name}", self.size
        if is_plain_vit(self.encoder.module):
            with self.report.attempt(subject, required=False):
                timing = size.batch, size.seconds / 2, may_compile
                for line in fp8.trial(self.reference, self.device, *timing):
                    self.report.add(subject, line)


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu runs the checks at a small size")
    parser.add_argument("--encoder", action="append", help="in place of a ResNet and a ViT-L")
    parser.add_argument("--random-weights", action="store_true", help="for --encoder too")
    parser.add_argument("--only", action="append", choices=PARTS)
    options, report = parser.parse_args(arguments), Report()
    try:
        device = choose_device(options.device)
    except Refused as error:
        parser.error(str(error))
    parts, size = options.only or PARTS, GPU_SIZE if device.type == "cuda" else CPU_SIZE
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    report.add("machine", f"{hardware}, {cpu_count()} cores, torch {torch.__version__}")
    if device.type == "cpu":
        report.add("size", "small, so the rates are too brief to mean anything")

    subjects, seeded = [], options.random_weights or not options.encoder
    for name in (options.encoder or size.encoders) if set(parts) != {"training"} else ():
        with report.attempt(name):
            subjects.append(Subject(name, seeded, device, size, report))
    for subject in subjects if "parity" in parts else ():
        subject.check_parity(options.device)
    for name, step in training.steps(device) if "training" in parts else ():
        with report.attempt(f"training, {name}"):
            report.add(f"training, {name}", *step())
    for subject in subjects if "speed" in parts else ():
        subject.measure_speed()
    for subject in subjects if "fp8" in parts else ():
        subject.try_fp8()
    print(f"{report.failures} CHECKS FAIL" if report.failures else "No check fails.")
    return int(report.failures > 0)


def show_fallbacks():
    """Whether graphs, fused kernels and nvJPEG are in use."""
    logging.basicConfig(format="             %(message)s")
    logging.getLogger("toolkit.embedding").setLevel(logging.DEBUG)
