"""What a MoVL run can be asked for."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from formats.recipe import Precision, Seed

Preset = Literal["default", "paper"]
Strategy = Literal["mix", "lp", "vp", "lp-vp", "lp-mix", "full"]
Phase = Literal["lp", "vp", "mix", "full"]
PromptKind = Literal["deep", "pad", "overlay", "patch", "random-patch"]
Init = Literal["blank", "random"]
Loss = Literal["joint", "ce"]
Matching = Literal["frequency", "random"]

MOVL = "movl"  # also what datasets call a run that served as their encoder: paths must not travel
BATCH_SIZE, CAMELYON17_BATCH_SIZE = 128, 256
PRESETS: dict[Preset, dict[str, Any]] = {
    "default": {"prompt": "deep", "augment": True, "whiten": True, "l2": 10.0},
    "paper": {"prompt": "pad", "augment": False, "whiten": False, "l2": 0.0},
}


class MovlSettings(Struct, frozen=True, kw_only=True):
    """A setting that is None takes its value from the preset, the backbone and the data.

    `matching` and `class_text` serve `vp`: the first on an ImageNet classifier, the second on CLIP.
    """

    preset: Preset | None = None
    backbone: str = "resnet18"
    strategy: Strategy = "mix"
    epochs: Annotated[int, Meta(ge=1, le=100_000)] = 20
    prompt: PromptKind | None = None
    prompt_size: Annotated[int, Meta(ge=1)] = 30
    init: Init = "blank"
    loss: Loss = "joint"
    alpha: Annotated[float, Meta(ge=0, le=100)] = 1.0
    augment: bool | None = None
    whiten: bool | None = None
    l2: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    matching: Matching = "frequency"
    class_text: dict[str, str] = {}
    learning_rate: Annotated[float, Meta(gt=0, le=10)] | None = None
    batch_size: Annotated[int, Meta(ge=1, le=65_536)] | None = None
    precision: Precision = "auto"
    seed: Seed = 0

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Release 1 stored no preset, and followed the paper."""
        return msgspec.convert({"preset": "paper", **stored}, cls).filled()

    def filled(self) -> Self:
        """With the preset's value for each setting that was left open."""
        preset = self.preset or "default"
        values = {name: v for name, v in PRESETS[preset].items() if getattr(self, name) is None}
        return replace(self, preset=preset, **values)

    @property
    def prompted(self) -> bool:
        return self.strategy not in ("lp", "full")

    @property
    def phases(self) -> list[tuple[Phase, int]]:
        """What is trained in turn, and for how many epochs."""
        first = self.epochs // 2
        match self.strategy:
            case "lp-vp":
                return [("lp", first), ("vp", self.epochs - first)]
            case "lp-mix":
                return [("lp", first), ("mix", self.epochs - first)]
            case only:
                return [(only, self.epochs)]
