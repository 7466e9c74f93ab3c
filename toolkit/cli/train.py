"""The commands for slide models: `train`, `sweep`, `compare` and `predict`."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from toolkit.cli import label_options as table
from toolkit.cli import options as shared

log = logging.getLogger(__name__)

train_app = typer.Typer(help="Train and evaluate a model.", no_args_is_help=True)

MODELS = {
    "protomixer": "Train ProtoMixer on prototype bags, or on features that it clusters.",
    "abmil": "Train the attention MIL baseline on features (every tile) or on bags.",
    "linear": "Train the linear baseline on each slide's mean feature.",
}


def _evaluation(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Evaluation", **more)


def _model(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Model", **more)


Folds = Annotated[int, _evaluation("Folds of cross-validation.", min=2)]
Repeats = Annotated[int, _evaluation("Repeats, each with other folds.", min=1)]
SplitBy = Annotated[Literal["patient", "site"], _evaluation("What stays within one fold.")]
Seed = Annotated[int, _evaluation("Seeds the folds and the training.", min=0)]
OneSlidePerPatient = Annotated[
    bool, _evaluation("Where no patient is known, each slide is one.", "--one-slide-per-patient")
]
Preset = Annotated[Literal["default", "paper"], _model("ProtoMixer: ours, or as published.")]
Epochs = Annotated[int | None, _model("Passes over the training slides.", min=1)]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]


def train_slide_model(
    context: typer.Context,
    inputs: Annotated[list[Path], typer.Argument(help="Bag datasets, packs or feature datasets.")],
    out: Annotated[Path, typer.Option(help="The run folder. The same call resumes it.")],
    labels: table.LabelTable = None,
    folds: Folds = 5,
    repeats: Repeats = 1,
    split_by: SplitBy = "patient",
    split_column: Annotated[
        str | None, _evaluation("Your own split: train and test, or a fold.", metavar="NAME")
    ] = None,
    test: Annotated[list[Path] | None, _evaluation("An external test set. Repeatable.")] = None,
    test_labels: Annotated[Path | None, _evaluation("Its labels, if not in --labels.")] = None,
    one_slide_per_patient: OneSlidePerPatient = False,
    seed: Seed = 0,
    preset: Preset = "default",
    k: Annotated[int | None, _model("Cluster features into this many prototypes.", "--k")] = None,
    normalize: Annotated[bool, _model("L2-normalise features before that.", "--normalize")] = False,
    guided: Annotated[
        bool,
        _model("Add telling tiles to each bag, for small lesions. Needs features.", "--guided"),
    ] = False,
    guide: Annotated[Path | None, _model("The run that guided packed or merged bags.")] = None,
    epochs: Epochs = None,
    learning_rate: Annotated[float | None, _model("The peak learning rate.")] = None,
    augment: Annotated[
        bool | None, _model("Train with noise and dropout. On, except on guided bags.")
    ] = None,
    site_damping: Annotated[
        float | None, _model("Turns down what tells sites apart. 0 is off.")
    ] = None,
    domain: Annotated[
        Literal["none", "slide", "site"] | None, _model("What the adversarial branch hides.")
    ] = None,
    alpha: Annotated[float | None, _model("How fast the adversary's strength rises.")] = None,
    remix: Annotated[bool, _model("abmil on bags: mix bags of one class.", "--remix")] = False,
    instance_loss: Annotated[
        bool, _model("abmil: add CLAM's instance-level loss.", "--instance-loss")
    ] = False,
    slide_column: table.SlideColumn = None,
    label_column: table.LabelColumn = None,
    patient_column: table.PatientColumn = None,
    site_column: table.SiteColumn = None,
    sheet: table.Sheet = None,
    slide_table: table.SlideTable = None,
    patient_pattern: table.PatientPattern = None,
    label_map: table.LabelMap = None,
    assume_compatible: shared.AssumeCompatible = False,
    device: Device = "auto",
) -> None:
    from toolkit.models.mil.settings import INSTANCE_LOSS, REMIX, settings_for

    settings = settings_for(
        str(context.info_name),
        preset,
        epochs=epochs,
        learning_rate=learning_rate,
        site_damping=site_damping,
        domain=domain,
        alpha=alpha,
        remix=REMIX if remix else None,
        instance_loss=INSTANCE_LOSS if instance_loss else None,
        augment=augment,
    )
    sources, protocol = _study(locals())
    from toolkit.workflows.train import train

    metrics = train(
        sources,
        out,
        settings=settings,
        protocol=protocol,
        k=k,
        normalize=normalize,
        guided=guided,
        guide=guide,
        device=device,
    )
    figures = ", ".join(
        f"{name} {metrics[key]['mean']:.3f} ± {metrics[key]['std']:.3f}"
        if metrics[key]["mean"] is not None
        else f"{name} undefined"
        for name, key in (("AUROC", "auroc"), ("macro-F1", "macro_f1"), ("accuracy", "accuracy"))
    )
    log.info(f"train: {figures} ({metrics['evaluation']}). The run is in {out}.")


for _name, _summary in MODELS.items():
    train_app.command(_name, help=_summary)(train_slide_model)


def _study(options: dict[str, Any]) -> tuple[Any, Any]:
    """The `Sources` and `Protocol` that a command's options stand for, matched by name."""
    from dataclasses import fields

    from toolkit.cohort.folds import Protocol
    from toolkit.cohort.study import Sources
    from toolkit.tables.columns import LabelOptions

    def among(names: list[str]) -> dict[str, Any]:
        return {name: options[name] for name in names if options.get(name) is not None}

    label_options = table.label_options(**among([field.name for field in fields(LabelOptions)]))
    sources = Sources(label_options=label_options, **among([f.name for f in fields(Sources)]))
    return sources, Protocol(**among(list(Protocol.__struct_fields__)))


def sweep(
    features: Annotated[Path, typer.Argument(help="A feature dataset.")],
    out: Annotated[Path, typer.Option(help="A folder for the bags, the runs and sweep.csv.")],
    labels: table.LabelTable = None,
    k: Annotated[
        list[str] | None, _model("Such as 4,8. By default the paper's nine, 1 to 16.", "--k")
    ] = None,
    folds: Folds = 5,
    repeats: Repeats = 1,
    split_by: SplitBy = "patient",
    one_slide_per_patient: OneSlidePerPatient = False,
    seed: Seed = 0,
    preset: Preset = "default",
    epochs: Epochs = None,
    slide_column: table.SlideColumn = None,
    label_column: table.LabelColumn = None,
    patient_column: table.PatientColumn = None,
    site_column: table.SiteColumn = None,
    sheet: table.Sheet = None,
    slide_table: table.SlideTable = None,
    patient_pattern: table.PatientPattern = None,
    label_map: table.LabelMap = None,
    device: Device = "auto",
) -> None:
    """Train ProtoMixer for several numbers of prototypes, and compare them."""
    sources, protocol = _study(locals() | {"inputs": [features]})
    from toolkit.models.mil.settings import settings_for
    from toolkit.workflows import sweep as step
    from toolkit.workflows.compare import as_text

    results = step.sweep(
        sources,
        out,
        k=shared.whole_numbers(k) if k else step.PAPER_SWEEP,
        settings=settings_for("protomixer", preset, epochs=epochs),
        protocol=protocol,
        device=device,
    )
    typer.echo(as_text(results))


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run folders.")],
    out: Annotated[Path | None, typer.Option(help="Also write every column to this CSV.")] = None,
) -> None:
    """Show runs side by side, with time per epoch and memory."""
    from toolkit.tables.writing import check_writable, write_csv
    from toolkit.workflows import compare as step

    results = step.compare(runs)
    if out is not None:
        check_writable(out, ",".join(results.columns[:3]))
        write_csv(results, out)
    typer.echo(step.as_text(results))


def predict(
    run: Annotated[Path, typer.Argument(help="A run folder, or a packed run.")],
    inputs: Annotated[
        list[Path], typer.Argument(help="Slides, datasets, packs or, for MoVL, images.")
    ],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
    work: Annotated[
        Path | None, typer.Option(help="Keep features and bags here, and resume from them.")
    ] = None,
    encoder: Annotated[
        str | None, typer.Option(help="Where the run's encoder is now, if it has moved.")
    ] = None,
    heatmaps: Annotated[
        Path | None, typer.Option(help="A folder for each slide's heat map, as PNG and GeoJSON.")
    ] = None,
    heatmap_class: Annotated[
        str | None, typer.Option(help="The class to map.", show_default="the predicted one")
    ] = None,
    device: shared.Device = "auto",
    assume_compatible: shared.AssumeCompatible = False,
    max_failed: shared.MaxFailed = 0,
    reader: shared.Reader = "auto",
    slide_mpp: shared.SlideMpp = None,
    mpp_table: shared.MppTable = None,
    regions: shared.Regions = None,
    allow_enlarging: shared.AllowEnlarging = False,
) -> None:
    """Classify new slides with a trained model, repeating the steps that it was trained on."""
    reading = shared.reading_from(locals())
    from toolkit.workflows.predict import predict as step

    result = step(
        run,
        inputs,
        out,
        reading=reading,
        encoder=encoder,
        device=device,
        assume_compatible=assume_compatible,
        work=work,
        heatmaps=heatmaps,
        heatmap_class=heatmap_class,
    )
    if len(result.failures) > max_failed:
        raise typer.Exit(1)
