"""The visual prompt: learned values that are added to a normalised image."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from formats.errors import Refused
from toolkit.models.movl.settings import MovlSettings, PromptKind

BLANK_VALUE = 0.001


class Prompt(nn.Module):
    """A border or a square patch, `width` pixels wide. `pad` shrinks the image to fit inside it.

    Of a `deep` prompt this is the border. The `Learner` holds its offsets.
    """

    indices: Tensor

    def __init__(self, kind: PromptKind, width: int, size: tuple[int, int]) -> None:
        super().__init__()
        is_border = kind in ("deep", "pad", "overlay")
        if width > (widest := (min(size) - 1) // 2 if is_border else min(size)):
            raise Refused(
                f"A prompt of {width} pixels does not fit the backbone's {size[0]} × {size[1]}. "
                f"Choose a --prompt-size of at most {widest}."
            )
        self.kind, self.width, self.size = kind, width, size
        self.margin = width if kind == "pad" else 0
        self.image_size = (size[0] - 2 * self.margin, size[1] - 2 * self.margin)
        mask = torch.full((3, *size), is_border)
        if is_border:
            mask[:, width:-width, width:-width] = False
        else:
            mask[:, :width, :width] = True
        self.register_buffer("indices", mask.flatten().nonzero()[:, 0], persistent=False)
        self.values = nn.Parameter(torch.full((len(self.indices),), BLANK_VALUE))

    def forward(self, images: Tensor) -> Tensor:
        return self.frame(images) + self.pattern()

    def frame(self, images: Tensor) -> Tensor:
        """Images of `image_size`, with room around them for the prompt."""
        return functional.pad(images, [self.margin] * 4) if self.margin else images

    def pattern(self, position: tuple[float, float] = (0.5, 0.5)) -> Tensor:
        """The prompt on an empty image. A random patch lies at `position`, from 0 to 1."""
        empty = self.values.new_zeros(3 * self.size[0] * self.size[1])
        pattern = empty.index_copy(0, self.indices, self.values).view(1, 3, *self.size)
        if self.kind != "random-patch":
            return pattern
        room = (side - self.width + 1 for side in self.size)
        return pattern.roll([int(at * n) for at, n in zip(position, room, strict=True)], (2, 3))


def build_prompt(settings: MovlSettings, size: tuple[int, int]) -> Prompt | None:
    """The prompt that a run starts from, if its strategy has one."""
    if not settings.prompted:
        return None
    assert settings.prompt
    prompt = Prompt(settings.prompt, settings.prompt_size, size)
    if settings.init == "random":
        nn.init.normal_(prompt.values, generator=torch.Generator().manual_seed(settings.seed))
    return prompt
