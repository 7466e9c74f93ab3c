"""A trial of FP8 in the ViT path. It measures, and `toolkit embed` does not use it."""

import torch
from torch.nn import functional

from benchmarks.gpu.speed import network_rate
from toolkit.embedding.parity import plain_input
from toolkit.embedding.vit import Arithmetic, fast_vit

FP8 = torch.float8_e4m3fn
MAX_TILE_ERROR, MAX_MEAN_ERROR = 0.03, 0.01  # the limits of int8


def quantised(rows):
    """FP8 values, and a scale for each row."""
    scales = rows.abs().amax(1, keepdim=True).float().clamp_min(1e-12) / torch.finfo(FP8).max
    return (rows / scales).to(FP8), scales


def scaled_product(rows, weight, row_scales, weight_scales, bias):
    if rows.is_cpu:  # the same rounding, multiplied in fp32
        return rows.float() @ weight.float().T * row_scales * weight_scales + bias
    return torch._scaled_mm(
        rows, weight.T, row_scales, weight_scales, bias=bias, out_dtype=torch.bfloat16
    )


class Fp8Arithmetic(Arithmetic):
    """A scale for each token and each output. The class token of the later blocks has 16 bits."""

    def __init__(self, device):
        on_gpu = device.type == "cuda"
        super().__init__(device, torch.bfloat16 if on_gpu else torch.float32)
        self.exact = Arithmetic(device, self.dtype)
        self.exact_share = 0.5

    def linear(self, weights):
        weight, scales = quantised(weights.joined(self.device, torch.float32))
        scales, bias = scales.reshape(1, -1), weights.bias.to(self.device, self.dtype)
        gelu = weights.gelu

        def run(x):
            rows, row_scales = quantised(x.flatten(0, 1))
            y = scaled_product(rows, weight, row_scales, scales, bias).unflatten(0, x.shape[:2])
            return functional.gelu(y, approximate=gelu) if gelu else y

        return run


def errors(found, expected):
    """The mean relative error of a tile, and the relative error of the tiles' mean."""
    tile = ((found - expected).norm(dim=1) / expected.norm(dim=1)).mean()
    return float(tile), float((found - expected).mean(0).norm() / expected.mean(0).norm())


def verdict(found, expected):
    """Taking off the mean error shows the most that a correction for each slide could gain."""
    tile, mean = errors(found, expected)
    unshifted, _ = errors(found - (found - expected).mean(0), expected)
    if tile < MAX_TILE_ERROR and mean < MAX_MEAN_ERROR:
        outcome = "within the limits"
    elif unshifted < MAX_TILE_ERROR:
        outcome = "within the limits only if corrected"
    else:
        outcome = "outside the limits"
    return f"{tile:.1%} a tile ({unshifted:.1%} with no shift), {mean:.1%} for the mean: {outcome}"


def trial(reference, device, batch, seconds, may_compile):
    """Lines that report FP8's error, and its speed beside fp16's, without and with the compiler."""
    on_gpu, module = device.type == "cuda", reference.encoder.module
    if on_gpu and torch.cuda.get_device_capability(device) < (8, 9):
        yield "not tried: FP8 needs compute capability 8.9"
        return
    images = plain_input(reference.encoder, reference.tiles).to(device)
    fp8 = fast_vit(module, Fp8Arithmetic(device))
    with torch.inference_mode():
        found = fp8(images).cpu()
    yield f"error {verdict(found, reference.features)}"
    if not on_gpu:
        return
    images = images[torch.arange(batch) % len(images)]
    networks = {"FP8": fp8, "fp16": fast_vit(module, Arithmetic(device, torch.float16))}
    for name, network in networks.items():
        yield f"the network alone in {name}: {network_rate(network, images, seconds):,.0f} tiles/s"
    for name, network in networks.items():
        if not may_compile():
            yield f"torch.compile in {name} was left out, for lack of time"
            continue
        for block in network.model.blocks:
            block.compile(dynamic=False)  # fuses each rounding into the layer before it
        yield f"compiled, in {name}: {network_rate(network, images, seconds):,.0f} tiles/s"
