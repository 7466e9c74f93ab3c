"""The default learning rates."""

from torch import nn

from toolkit.embedding.encoder import Encoder


def default_learning_rate(strategy: str, encoder: Encoder) -> float:
    """The paper's rates, but for fine-tuning a network with batch norm.

    The paper's 0.01 is too high for that: 5e-4 was chosen on validation data, as
    docs/movl-results.md shows. Other transformers follow CLIP.
    """
    if strategy == "full":
        has_batch_norm = any(isinstance(m, nn.BatchNorm2d) for m in encoder.module.modules())
        return 5e-4 if has_batch_norm and encoder.text is None else 1e-4
    is_large_clip = "vit-l-14" in encoder.name.lower() or encoder.name.lower() == "clip-vit-l14"
    return 0.1 if strategy == "mix" and is_large_clip else 0.01
