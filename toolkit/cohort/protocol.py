"""How a model is evaluated."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from formats.recipe import Seed

SplitBy = Literal["patient", "site"]


class Protocol(Struct, frozen=True, kw_only=True):
    """How a model is evaluated. It is the same for every model, and so are the folds."""

    folds: Annotated[int, Meta(ge=2, le=1000)] = 5
    repeats: Annotated[int, Meta(ge=1, le=1000)] = 1
    split_by: SplitBy = "patient"
    seed: Seed = 0
    one_slide_per_patient: bool = False
