"""Prints the errors of the largest possible products, with and without the guard against
saturation. See test_int8.py."""

import json
import threading

import torch
from torch import nn

from toolkit.embedding.kernels import integers, resnet_int8, vit_int8
from toolkit.embedding.kernels.convolution import FusedConv
from toolkit.embedding.vit import Weights

ONES = torch.ones(64)


def convolution():
    plain = nn.Conv2d(64, 64, 1, bias=False).eval().requires_grad_(False)
    conv = FusedConv(plain, nn.BatchNorm2d(64).eval(), ONES.device, ONES.dtype, relu=False)
    x = torch.full((2, 64, 4, 4), 255, dtype=torch.uint8).to(memory_format=torch.channels_last)
    weight = torch.ones(64, 64, 1, 1)
    return resnet_int8._Int8Conv(conv, weight, [*x.shape], ONES, ONES, ONES)(x) / (64 * 255)


def linear():
    """The rotation turns these rows into constants."""
    row, thread = ONES @ vit_int8._hadamard(), threading.local()
    weight = row.repeat(64, 1)
    thread.centres = {weight.data_ptr(): (0 * ONES, 0 * ONES)}
    return vit_int8._Int8(thread).linear(Weights([weight], 0 * ONES))(row.repeat(1, 8, 1)) / 64


def errors():
    return [(layer() - 1).abs().max().item() for layer in (convolution, linear)]


if __name__ == "__main__":
    found = {"saturates": integers.products_saturate(), "guarded": errors()}
    resnet_int8.products_saturate = vit_int8.products_saturate = lambda: False
    print(json.dumps(found | {"unguarded": errors()}))
