"""The default learning rates."""

from torch import nn

from toolkit.embedding.encoder import Encoder
from toolkit.models.movl.settings import MovlSettings

OFFSETS_SHARE = 0.3  # of the learning rate, for a deep prompt's offsets


def default_learning_rate(settings: MovlSettings, encoder: Encoder) -> float:
    """The paper's 0.01 is too high to fine-tune a network with batch norm.

    5e-4 was chosen on validation data. Other transformers follow CLIP.
    """
    is_paper = settings.preset == "paper"
    if settings.strategy == "full":
        has_batch_norm = any(isinstance(m, nn.BatchNorm2d) for m in encoder.module.modules())
        if has_batch_norm and encoder.text is None:
            return 0.01 if is_paper else 5e-4
        return 1e-4
    is_large_clip = "vit-l-14" in encoder.name.lower() or encoder.name.lower() == "clip-vit-l14"
    return 0.1 if is_paper and settings.strategy == "mix" and is_large_clip else 0.01
