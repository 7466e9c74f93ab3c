import os
from pathlib import Path

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer

from toolkit.embedding.encoder import Encoder
from toolkit.embedding.from_timm import Pooled
from toolkit.embedding.kernels.fallback import has_fused_kernels

ROOT, CPU = Path(__file__).parents[2], torch.device("cpu")
# torch picks its instruction set once, so it takes another process to be limited to AVX2.
AVX2 = os.environ | {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

needs_kernels = pytest.mark.skipif(
    not has_fused_kernels(CPU, torch.float32), reason="the kernels need an x86 CPU"
)
needs_avx2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")


def small_vit(pooling="default", **options):
    torch.manual_seed(0)
    model = VisionTransformer(64, 16, embed_dim=64, depth=3, num_heads=2, **options)
    for weight in model.eval().requires_grad_(False).parameters():
        weight += 0.05 * torch.randn_like(weight)
    half = (0.5, 0.5, 0.5)
    module = Pooled(model, pooling)
    return Encoder(
        name="v",
        architecture="v",
        module=module,
        pooling=pooling,
        size=(64, 64),
        mean=half,
        std=half,
    )
