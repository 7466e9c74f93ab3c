"""An encoder made fast for inference, on one device and at one precision."""

import copy
import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from formats.errors import Refused
from toolkit.embedding.cache import remembered
from toolkit.embedding.encoder import Encoder, Normalise
from toolkit.embedding.kernels.fallback import has_bf16_instructions as has_bf16_instructions
from toolkit.embedding.kernels.fallback import has_fused_kernels, instruction_sets, try_kernels
from toolkit.embedding.kernels.linear import BorrowedArithmetic, OneDnnArithmetic
from toolkit.embedding.kernels.resnet import FusedResNet, is_fusable_resnet
from toolkit.embedding.vit import Arithmetic, fast_vit, is_plain_vit

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MIN_COSINE = 0.9996  # on synthetic tiles: real ones must reach 0.999, and can err twice as much

Network = Callable[[Tensor], Tensor]  # from N × 3 × H × W pixels of 0 to 255 to features


class Frozen:
    """From N × H × W × 3 uint8 pixels to N × D float32 features. The encoder stays as it is.

    Make the first call from one thread: it packs the weights, and settles `fused`. With `brief`,
    a large network in fp32 holds no copy of its weights, and is a little slower.
    """

    def __init__(
        self, encoder: Encoder, device: torch.device, precision: str, *, brief: bool = False
    ) -> None:
        self.device, self.precision, self._dtype = device, precision, DTYPES[precision]
        self._normalise, self._brief = Normalise(encoder).to(device), brief and precision == "fp32"
        self.is_vit = is_plain_vit(encoder.module)
        is_resnet = is_fusable_resnet(getattr(encoder.module, "model", None))
        has_kernels = is_resnet or (self.is_vit and device.type == "cpu")
        self.fused = has_kernels and has_fused_kernels(device, self._dtype)
        network = try_kernels(lambda: self._with_kernels(encoder.module)) if self.fused else None
        self._network = network or self._in_plain_torch(encoder.module)
        self._fallback = encoder.module if network else None  # until the kernels have run once

    @torch.inference_mode()
    def __call__(self, pixels: Tensor) -> Tensor:
        pixels = pixels.permute(0, 3, 1, 2)
        if self._fallback is not None:
            features = try_kernels(lambda: self._network(pixels))
            module, self._fallback = self._fallback, None
            if features is not None:
                return features
            self._network = self._in_plain_torch(module)
        return self._network(pixels)

    def _with_kernels(self, module: nn.Module) -> Network:
        normalise = self._normalise
        if self.is_vit:
            arithmetic = BorrowedArithmetic if self._brief else OneDnnArithmetic
            return nn.Sequential(normalise, fast_vit(module, arithmetic(self.device, self._dtype)))
        resnet = FusedResNet(module.model, normalise, self.device, self._dtype)
        return lambda pixels: resnet(normalise.resize(pixels))

    def _in_plain_torch(self, module: nn.Module) -> Network:
        normalise, device, dtype, self.fused = self._normalise, self.device, self._dtype, False
        if self.is_vit:
            return nn.Sequential(normalise, fast_vit(module, Arithmetic(device, dtype)))
        network = cast_weights(module, device, dtype)

        def run(pixels: Tensor) -> Tensor:
            images = normalise(pixels)
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                features = network(images)
            if not isinstance(features, Tensor):
                raise Refused(
                    f"The encoder returns a {type(features).__name__}, and not a tensor. Wrap it "
                    "in a module that returns N × D features."
                )
            return features.float()

        return run


def cast_weights(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy whose matrix weights are cast once. Norms and the residual stream stay in fp32."""
    copies: dict[int, object] = {}
    first = next((layer for layer in module.modules() if type(layer) is nn.Conv2d), None)
    for layer in module.modules():
        if layer is first and dtype == torch.bfloat16:
            copies[id(layer)] = exact = copy.deepcopy(layer)
            exact.__class__ = _FullPrecisionConv
            continue
        for name, weight in layer.named_parameters(recurse=False):
            matrix = type(layer) in (nn.Linear, nn.Conv2d) or name.startswith("in_proj")
            data = weight.to(device, dtype if matrix else weight.dtype)
            if type(layer) is nn.Conv2d and data.ndim == 4:
                data = data.contiguous(memory_format=torch.channels_last)
            copies[id(weight)] = nn.Parameter(data, requires_grad=False)
    return copy.deepcopy(module, copies).to(device)


class _FullPrecisionConv(nn.Conv2d):
    """For the first layer: bf16 keeps only every other grey level of bright pixels."""

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return super().forward(images.float())


def choose_precision(encoder: Encoder, device: torch.device, requested: str, size: int) -> str:
    """`auto` takes the fastest precision at which this encoder still matches fp32."""
    if requested != "auto":
        return requested
    hardware: object
    if device.type == "cuda":
        candidates = ["fp16", "bf16"][: 1 + (torch.cuda.get_device_capability(device) >= (8, 0))]
        hardware = torch.cuda.get_device_name(device)
    else:
        candidates, hardware = ["bf16"] if has_bf16_instructions() else [], instruction_sets()
    if not candidates:
        return "fp32"
    network = encoder.weights, encoder.architecture, encoder.pooling, encoder.preprocessing
    return remembered(
        (network, encoder.model_args, size, candidates, hardware),
        lambda: _probe(encoder, device, candidates, size),
    )


def _probe(encoder: Encoder, device: torch.device, candidates: list[str], size: int) -> str:
    pixels = synthetic_tiles(size).to(device)
    exact = Frozen(encoder, device, "fp32", brief=True)(pixels)
    for precision in candidates:
        cosine = functional.cosine_similarity(Frozen(encoder, device, precision)(pixels), exact)
        if cosine.min() >= MIN_COSINE:
            return precision
        log.info(f"{encoder.name} is too inaccurate in {precision} (cosine {cosine.min():.4f}).")
    return "fp32"


def synthetic_tiles(size: int) -> Tensor:
    """Synthetic glass, fat, stroma and dense nuclei. Flat tiles suffer most from rounding."""
    generator = torch.Generator().manual_seed(0)
    blobs = functional.interpolate(
        torch.rand(4, 2, 24, 24, generator=generator), size, mode="bicubic"
    )
    density = torch.tensor([0.01, 0.15, 0.7, 1.5]).view(4, 1, 1, 1)
    stains = (density * blobs.clamp(0) ** 3).permute(0, 2, 3, 1)
    absorbance = stains @ torch.tensor([[1.3, 1.4, 0.6], [0.2, 1.6, 0.5]])
    noise = (0.3 + 2 * density) * torch.randn(4, size, size, 1, generator=generator)
    return (243 * torch.exp(-absorbance) + noise).clamp(0, 255).to(torch.uint8)
