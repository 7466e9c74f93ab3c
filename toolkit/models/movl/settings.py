"""What a MoVL run can be asked for. The defaults are the published ones, but for `full`'s rate."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from formats.recipe import Precision, Seed

Strategy = Literal["mix", "lp", "vp", "lp-vp", "lp-mix", "full"]
Phase = Literal["lp", "vp", "mix", "full"]
PromptKind = Literal["pad", "overlay", "patch", "random-patch"]
Init = Literal["blank", "random"]
Loss = Literal["joint", "ce"]
Matching = Literal["frequency", "random"]

MOVL = "movl"  # also what datasets call a run that served as their encoder: paths must not travel
BATCH_SIZE, CAMELYON17_BATCH_SIZE = 128, 256


class MovlSettings(Struct, frozen=True, kw_only=True):
    """`learning_rate` and `batch_size` default to values for the backbone and the data.

    `matching` and `class_text` serve `vp`: the first on an ImageNet classifier, the second on CLIP.
    """

    backbone: str = "resnet18"
    strategy: Strategy = "mix"
    epochs: Annotated[int, Meta(ge=1, le=100_000)] = 20
    prompt: PromptKind = "pad"
    prompt_size: Annotated[int, Meta(ge=1)] = 30
    init: Init = "blank"
    loss: Loss = "joint"
    alpha: Annotated[float, Meta(ge=0, le=100)] = 1.0
    matching: Matching = "frequency"
    class_text: dict[str, str] = {}
    learning_rate: Annotated[float, Meta(gt=0, le=10)] | None = None
    batch_size: Annotated[int, Meta(ge=1, le=65_536)] | None = None
    precision: Precision = "auto"
    seed: Seed = 0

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
