"""Prints int8's errors with and without its guard against saturation. See test_int8.py."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from tests.embedding.support import CPU, small_vit
from toolkit.embedding.frozen import synthetic_tiles
from toolkit.embedding.int8 import start_int8
from toolkit.embedding.kernels import integers, resnet_int8, vit_int8
from toolkit.embedding.registry import load_encoder


def tile_error(encoder, *, guarded):
    resnet_int8.products_saturate = vit_int8.products_saturate = lambda: guarded
    tiles = synthetic_tiles(256)[3].view(4, 64, 4, 64, 3).transpose(1, 2).flatten(0, 1)
    with ThreadPoolExecutor(1) as threads:
        return start_int8(encoder, CPU, 64).for_slide(tiles, threads)[1].tile_error


if __name__ == "__main__":
    torch.set_num_threads(1)
    encoders = {"resnet": replace(load_encoder("resnet18"), size=(64, 64)), "vit": small_vit()}
    found = {n: [tile_error(e, guarded=g) for g in (True, False)] for n, e in encoders.items()}
    print(json.dumps(found | {"saturates": integers.products_saturate()}))
