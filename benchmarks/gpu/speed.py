"""Steady rates in tiles a second. Each runs for a set time, so a slow card takes no longer."""

import copy
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

from toolkit.batch.cpus import cpu_count
from toolkit.batch.devices import torch_flags
from toolkit.embedding.encoder import Normalise


def steady_rate(step, seconds):
    """`step` waits for its result, and returns how many tiles it did. The first two warm up."""
    step(), step()
    done, start = 0, time.perf_counter()
    while not done or time.perf_counter() - start < seconds:
        done += step()
    return done / (time.perf_counter() - start)


def engine_rate(engine, tiles, seconds):
    """From JPEG in memory, several slides at once, as in `toolkit embed`."""
    chunk = [tiles[number % len(tiles)] for number in range(2 * engine.batch)]

    def chunks():
        yield chunk, None
        while time.perf_counter() - start < seconds:
            yield chunk, None

    def embed_slide(_):
        return sum(len(features) for features, _ in engine.embed(chunks()))

    start = time.perf_counter()
    with ThreadPoolExecutor(engine.slides_at_once) as threads:
        done = sum(threads.map(embed_slide, range(engine.slides_at_once)))
    return done / (time.perf_counter() - start)


class EndlessTiles(torch.utils.data.IterableDataset):
    def __init__(self, tiles):
        self.tiles = tiles

    def __iter__(self):
        while True:
            yield from (np.array(Image.open(io.BytesIO(tile))) for tile in self.tiles)


@torch.inference_mode()
def plain_loop_rate(encoder, tiles, device, batch, seconds):
    """A careful user's loop: a DataLoader on all cores, uint8 uploads, and fp16 autocast."""
    on_gpu = device.type == "cuda"
    loader = torch.utils.data.DataLoader(
        EndlessTiles(tiles), batch, num_workers=cpu_count() * on_gpu, pin_memory=on_gpu
    )
    module = copy.deepcopy(encoder.module).to(device, memory_format=torch.channels_last)
    normalise, batches = Normalise(encoder).to(device), iter(loader)

    def step():
        images = normalise(next(batches).to(device, non_blocking=True).permute(0, 3, 1, 2))
        with torch.autocast(device.type, torch.float16, enabled=on_gpu):
            return len(module(images).cpu())

    with torch_flags(benchmark=True):
        for _ in range(2 * loader.num_workers):  # decoded while the kernels were chosen
            step()
        return steady_rate(step, seconds)


@torch.inference_mode()
def network_rate(network, images, seconds):
    """The network alone, on images that are already on the device."""
    return steady_rate(lambda: len(network(images).cpu()), seconds)
