"""A slide model's network and training, as data. Nothing here imports torch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from formats.recipe import Positive

Domain = Literal["none", "slide", "site"]

Share = Annotated[float, Meta(ge=0, lt=1)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Width = Annotated[int, Meta(ge=1, le=8192)]


class Settings(Struct, frozen=True, kw_only=True):
    """A field's default is what a stored model that lacks it was made with. See `heads.py`."""

    #: A key of `heads.HEADS`.
    network: str = "mixer"
    width: Width = 256
    blocks: Annotated[int, Meta(ge=0, le=64)] = 1
    token_width: Width = 64
    channel_width: Width = 64
    dropout: Share = 0.0

    standardise: bool = True
    #: How strongly to shrink the directions in which the training sites differ within a class.
    site_damping: Weight = 1.0
    #: Whether the next three apply. None means yes, except with exemplars, which noise drowns.
    augment: bool | None = None
    #: The share of a slide's features, and of its vectors, hidden in each training step.
    input_dropout: Share = 0.3
    token_dropout: Share = 0.25
    #: The standard deviation of the noise that training adds to each standardised feature.
    noise: Weight = 1.5
    #: A slide's weight in the loss is its class's size to the power of minus this.
    class_balance: Weight = 0.5
    calibrate: bool = True
    #: The networks in the ensemble. Each leaves out one part of the training patients.
    members: Annotated[int, Meta(ge=1, le=32)] = 1
    #: The share of the prediction that comes from ridge regression on the slide's mean.
    ridge: Annotated[float, Meta(ge=0, le=1)] = 0.0

    optimiser: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Annotated[float, Meta(gt=0, le=10)] = 4e-3
    weight_decay: Weight = 1.0
    epochs: Positive = 25
    batch_size: Positive = 64

    domain: Domain = "none"
    domain_widths: tuple[Width, Width] = (128, 64)
    alpha: Weight = 1.0
    #: The chance that a prototype is mixed with its nearest in another bag of its class.
    remix: Annotated[float, Meta(ge=0, le=1)] = 0.0
    #: The share of CLAM's instance-level loss in the whole loss.
    instance_loss: Share = 0.0
