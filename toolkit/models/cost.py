"""What a training cost in time and memory."""

import resource
import sys

import polars as pl
import torch


def cost(curves: pl.DataFrame, evaluated: list[str], device: torch.device) -> dict[str, object]:
    """Kept apart from the metrics, which the same seed repeats byte for byte."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    on_gpu = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    return {
        "device": device.type,
        "seconds_per_epoch": curves.filter(pl.col("model").is_in(evaluated))["seconds"].median(),
        "training_seconds": curves["seconds"].sum(),
        "peak_memory_mb": peak >> (20 if sys.platform == "darwin" else 10),
        "peak_gpu_memory_mb": on_gpu and on_gpu >> 20,
    }
