"""A finished MoVL run, put back together with its backbone."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from formats.errors import Refused
from formats.model import ModelFile
from formats.recipe import Precision
from formats.tensors import Array
from toolkit.embedding.encoder import Encoder, Normalise
from toolkit.embedding.registry import LOCAL, load_encoder
from toolkit.models.movl.offsets import with_offsets
from toolkit.models.movl.probe import Probe, blank_probe
from toolkit.models.movl.prompt import Prompt, build_prompt
from toolkit.models.movl.seen import saw
from toolkit.models.movl.settings import MOVL, MovlSettings
from toolkit.tasks.familiarity import Familiarity


@dataclass(frozen=True)
class Adapted:
    """`backbone` holds a deep prompt's offsets, or what `full` tuned.

    `white` is the top of the 16-bit range.
    """

    model: ModelFile
    settings: MovlSettings
    backbone: Encoder
    prompt: Prompt | None
    probe: Probe
    white: int
    familiarity: Familiarity | None

    @property
    def precision(self) -> Precision:
        """A run that asked for fp32 keeps to it. Others take what this machine does best."""
        return "fp32" if self.settings.precision == "fp32" else "auto"

    def encoder(self) -> Encoder:
        """The backbone as the run changed it. A probe alone changes nothing."""
        settings = self.settings
        if settings.strategy == "lp":
            return self.backbone
        change = f"{settings.prompt} {settings.prompt_size}" if self.prompt else "full"
        return replace(
            self.backbone,
            name=MOVL,
            architecture=f"{self.backbone.architecture}, adapted by MoVL ({change})",
            prompt=self.prompt and _PromptedPixels(self.backbone, self.prompt),
            saw=partial(saw, self.model),
        )


def load_adapted(model: ModelFile, run: Path, backbone: str | None = None) -> Adapted:
    """`backbone` says where the run's backbone is now. Its weights must have the same hash."""
    metadata, base = model.metadata, model.metadata.recipe.embedding
    if metadata.model != MOVL or base is None:
        raise Refused(f"{run} is a {metadata.model} run. Give the --out of `toolkit train movl`.")
    remedy = f"Name it: `predict --encoder BACKBONE`, or `embed --encoder {run}@BACKBONE`."
    if backbone is None and base.encoder == LOCAL:
        raise Refused(f"The backbone of {run} came from a local folder. {remedy}")
    encoder = load_encoder(backbone or base.encoder).for_tiles(base.input_size[0])
    same = (encoder.weights, encoder.preprocessing) == (base.weights, base.preprocessing)
    if not same or not base.may_have(encoder.model_args):
        raise Refused(
            f"{run} was trained on {base.architecture} with the weights {base.weights:.12}, and "
            f"{backbone or base.encoder} has {encoder.weights:.12} or is configured in another "
            f"way. The original backbone is needed. {remedy}"
        )
    settings = MovlSettings.from_stored(metadata.settings)
    if settings.strategy == "full":
        module, head = copy.deepcopy((encoder.module, encoder.head))
        own = list(module.state_dict().values())
        tuned = torch.tensor(model.weights["backbone"]).split([part.numel() for part in own])
        for part, values in zip(own, tuned, strict=True):
            part.copy_(values.view_as(part))
        encoder = replace(encoder, module=module, head=head)
    if "offsets" in model.weights:
        encoder = with_offsets(encoder, torch.tensor(model.weights["offsets"]))
    prompt = build_prompt(settings, encoder.size)
    probe = blank_probe(base.dim, len(metadata.classes))
    _restore(probe, model, "probe.")
    if prompt:
        _restore(prompt, model, "prompt.")
    white, familiarity = int(metadata.settings["white"]), Familiarity.from_tensors(model.weights)
    return Adapted(model, settings, encoder, prompt, probe, white, familiarity)


def prompt_picture(model: ModelFile) -> Array:
    """The learned prompt as RGB around grey. It needs no backbone."""
    recipe, settings = model.metadata.recipe, MovlSettings.from_stored(model.metadata.settings)
    assert recipe.embedding and settings.prompt
    prompt = Prompt(settings.prompt, settings.prompt_size, recipe.embedding.input_size)
    _restore(prompt, model, "prompt.")
    reach = prompt.values.abs().quantile(0.99).clamp(min=1e-12)
    shades = 128 + 127 * (prompt.pattern()[0] / reach).clamp(-1, 1)
    return shades.permute(1, 2, 0).to(torch.uint8).contiguous().numpy()


def _restore(module: nn.Module, model: ModelFile, prefix: str) -> None:
    state = {
        name: torch.tensor(model.weights[prefix + name]).view_as(own)
        for name, own in module.state_dict().items()
    }
    module.load_state_dict(state)
    module.requires_grad_(False)


class _PromptedPixels(nn.Module):
    """The prompt in pixels, as the fused ResNet normalises within its first convolution."""

    frame: Tensor

    def __init__(self, backbone: Encoder, prompt: Prompt) -> None:
        super().__init__()
        self._inner = inner = Normalise(replace(backbone, size=prompt.image_size))
        self._margin = prompt.margin
        black = inner(torch.zeros(1, 3, *prompt.image_size))
        self.register_buffer("frame", (prompt(black) - inner.shift) / inner.scale)

    def forward(self, pixels: Tensor) -> Tensor:
        return nn.functional.pad(self._inner.resize(pixels), [self._margin] * 4) + self.frame
