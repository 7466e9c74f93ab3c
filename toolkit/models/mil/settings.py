"""Each slide model's network and training, as data. Nothing here imports torch."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from formats.errors import Refused
from formats.recipe import Positive

Domain = Literal["none", "slide", "site"]

# ReMix's and CLAM's published values, for the options that switch them on.
REMIX, INSTANCE_LOSS = 0.5, 0.3

Share = Annotated[float, Meta(ge=0, lt=1)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Width = Annotated[int, Meta(ge=1, le=8192)]


class Settings(Struct, frozen=True, kw_only=True):
    """The defaults are ProtoMixer's default preset."""

    network: Literal["mixer", "paper-mixer", "abmil", "linear"] = "mixer"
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


PRESETS: dict[tuple[str, str], Settings] = {
    ("protomixer", "default"): Settings(),
    ("protomixer", "paper"): Settings(
        network="paper-mixer",
        blocks=12,
        token_width=1024,
        channel_width=2048,
        dropout=0.5,
        standardise=False,
        site_damping=0.0,
        augment=False,
        class_balance=0.0,
        calibrate=False,
        optimiser="sgd",
        learning_rate=1e-4,
        weight_decay=0.0,
        epochs=150,
        batch_size=1,
        domain="slide",
        domain_widths=(4096, 1024),
        alpha=0.001,
    ),
    ("abmil", "default"): Settings(network="abmil", blocks=0),
    ("linear", "default"): Settings(network="linear", blocks=0, token_dropout=0.0, noise=0.0),
}


def settings_for(model: str, preset: str = "default", **changes: object) -> Settings:
    """A model's preset with some fields changed. A change of None keeps the preset's value."""
    if (model, preset) not in PRESETS:
        offered = ", ".join(f"{name} --preset {kind}" for name, kind in PRESETS)
        raise Refused(f"There is no {preset} preset of {model}. Choose from: {offered}.")
    given = {name: value for name, value in changes.items() if value is not None}
    settings = msgspec.structs.replace(PRESETS[model, preset], **given)
    check_ranges(settings)
    if (settings.remix or settings.instance_loss) and model != "abmil":
        raise Refused(f"--remix and --instance-loss belong to abmil, not {model}. Leave them out.")
    if settings.domain != "none" and model == "linear":
        raise Refused("The linear model has no hidden layer for --domain to act on. Leave it out.")
    if "alpha" in given and settings.domain == "none":
        raise Refused("--alpha sets the adversary's schedule. Switch it on with --domain.")
    return settings


def check_ranges(options: Struct) -> None:
    try:
        msgspec.convert(msgspec.to_builtins(options), type(options))
    except msgspec.ValidationError as error:
        raise Refused(f"A setting is out of range: {error}. Correct that option.") from error
