"""Prints how often Winograd ran, and its errors against plain torch. See test_kernels.py."""

import json
from dataclasses import replace
from unittest.mock import patch

import torch

from toolkit.embedding.encoder import Normalise
from toolkit.embedding.frozen import Frozen, synthetic_tiles
from toolkit.embedding.kernels.winograd import Winograd
from toolkit.embedding.registry import load_encoder
from toolkit.models.movl.backbone import Backbone

CPU = torch.device("cpu")


def compared(found, expected):
    """`found` is called, and the Winograd convolutions in it are counted."""
    with patch.object(Winograd, "__call__", autospec=True, side_effect=Winograd.__call__) as spy:
        error = (found() - expected).norm() / expected.norm()
    return {"winograd_calls": spy.call_count, "error": error.item()}


def parity(name):
    encoder, tiles = replace(load_encoder(name), size=(72, 72)), synthetic_tiles(72)
    images = Normalise(encoder)(tiles.permute(0, 3, 1, 2))
    pattern = torch.zeros(1, 3, 72, 72, requires_grad=True)
    features = encoder.module(images + pattern)
    upstream = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    (gradient,) = torch.autograd.grad(features, pattern, upstream)

    embedding = compared(lambda: Frozen(encoder, CPU, "fp32")(tiles), features)
    with Backbone(encoder, CPU, "auto") as backbone:
        prompted = backbone(images, pattern)
        backward = compared(lambda: torch.autograd.grad(prompted, pattern, upstream)[0], gradient)
    return {"precision": backbone.precision, "embedding": embedding, "backward": backward}


if __name__ == "__main__":
    torch.set_num_threads(1)
    found = {name: parity(name) for name in ("resnet18", "resnet50")}
    print(json.dumps(found | {"capability": torch.backends.cpu.get_cpu_capability()}))
