"""The registry of slide models. Adding one is its network, and an entry here. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from formats.errors import Refused
from formats.recipe import Clustering, validate
from toolkit.models.mil.settings import Settings

_NO_CLASSES = {"site_damping": 0.0, "class_balance": 0.0}
_NETWORK_BY_TASK = {
    "regression": _NO_CLASSES | {"width": 128, "epochs": 20, "noise": 0.75, "ridge": 0.25},
    # A cohort has few events, which a network soon memorises.
    "survival": _NO_CLASSES | {"width": 128, "epochs": 8, "ridge": 0.5},
}


@dataclass(frozen=True, kw_only=True)
class Head:
    """A network with its default settings, which `toolkit train MODEL --preset PRESET` trains.

    `network` names a module class in this package, which is built from a `Shape` and `Settings`
    and has a final linear layer `head`.
    """

    model: str
    preset: str = "default"
    summary: str
    network: str
    settings: Settings
    #: What changes in `settings` for each task other than classification.
    by_task: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    #: How features become bags. None for a head that takes every tile.
    clustering: Clustering | None = None
    #: It sees only a slide's mean, and so has no hidden layer either.
    mean_only: bool = False
    #: Its input is a table of k rows at the features' width, with no room for single tiles.
    fixed_rows: bool = False
    #: Settings that only this head has, and the published value that True stands for.
    switches: Mapping[str, float] = field(default_factory=dict)

    def fits_one_thread(self, *, on_bags: bool) -> bool:
        """Small networks are fastest on one thread, and then give one result on any core count."""
        return self.mean_only or (on_bags and not self.fixed_rows)


_ALL = (
    Head(
        model="protomixer",
        summary="Train ProtoMixer on prototype bags, or on features.",
        network="mixer:SetMixer",
        settings=Settings(members=4),
        by_task=_NETWORK_BY_TASK,
        clustering=Clustering(),
    ),
    Head(
        model="protomixer",
        preset="paper",
        summary="ProtoMixer as published.",
        network="paper:PaperMixer",
        settings=Settings(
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
        clustering=Clustering(k=5, normalize=True),
        fixed_rows=True,
    ),
    Head(
        model="abmil",
        summary="Train attention MIL, a baseline, on features or on bags.",
        network="baselines:AttentionMIL",
        settings=Settings(network="abmil", blocks=0, members=4),
        by_task=_NETWORK_BY_TASK,
        switches={"remix": 0.5, "instance_loss": 0.3},
    ),
    Head(
        model="linear",
        summary="Train a linear baseline on each slide's mean feature.",
        network="baselines:MeanLinear",
        settings=Settings(network="linear", blocks=0, token_dropout=0.0, noise=0.0, members=4),
        by_task=dict.fromkeys(_NETWORK_BY_TASK, _NO_CLASSES | {"epochs": 20, "ridge": 0.5}),
        mean_only=True,
    ),
)
HEADS = {head.settings.network: head for head in _ALL}
SWITCHES = {name: head.model for head in _ALL for name in head.switches}


def head_of(settings: Settings) -> Head:
    if settings.network not in HEADS:
        raise Refused(
            f"This release has no network {settings.network}, only {', '.join(HEADS)}. A model "
            "from a later release needs an upgrade of protobag-toolkit."
        )
    return HEADS[settings.network]


def settings_for(
    model: str, preset: str = "default", task: str = "classification", **changes: object
) -> Settings:
    """A model's preset for a task, with some fields changed. None keeps the preset's value."""
    for head in HEADS.values():
        if (head.model, head.preset) == (model, preset):
            return changed(replace(head.settings, **head.by_task.get(task, {})), changes)
    offered = ", ".join(f"{head.model} ({head.preset})" for head in HEADS.values())
    raise Refused(f"There is no {preset} preset of {model}. Choose from: {offered}.")


def changed(settings: Settings, changes: Mapping[str, object]) -> Settings:
    """With some fields changed, or a refusal of those that do not fit its head."""
    head, given = head_of(settings), {n: value for n, value in changes.items() if value is not None}
    for name, owner in SWITCHES.items():
        if given.get(name) and name not in head.switches:
            flag = name.replace("_", "-")
            raise Refused(f"--{flag} belongs to {owner}, not {head.model}. Leave it out.")
        if isinstance(given.get(name), bool):
            given[name] = head.switches[name] if given[name] else 0.0
    if given.get("members") == 1:  # ridge's penalty is chosen on what members leave out
        given.setdefault("ridge", 0.0)
    settings = replace(settings, **given)
    validate(settings)
    if settings.domain != "none" and head.mean_only:
        raise Refused(f"The {head.model} model has no hidden layer for --domain. Leave it out.")
    if "alpha" in given and settings.domain == "none":
        raise Refused("--alpha sets the adversary's schedule. Switch it on with --domain.")
    return settings
