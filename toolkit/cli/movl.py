"""The `train movl` command."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from formats.errors import Refused
from toolkit.cli import label_options as table

log = logging.getLogger(__name__)


def _data(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Data", **more)


def _method(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Method", **more)


def movl(
    images: Annotated[
        Path, typer.Argument(help="A folder of images, a MedMNIST .npz, or a tile dataset.")
    ],
    out: Annotated[Path, typer.Option(help="The run folder. The same call resumes it.")],
    backbone: Annotated[
        str, _method("resnet18, resnet50, clip-vit-b32, clip-vit-l14, or any other encoder.")
    ] = "resnet18",
    strategy: Annotated[
        Literal["mix", "lp", "vp", "lp-vp", "lp-mix", "full"],
        _method("What is trained: lp is the probe, vp the prompt, mix both, full the backbone."),
    ] = "mix",
    epochs: Annotated[int, _method("Passes over the training images.", min=1)] = 20,
    prompt: Annotated[
        Literal["pad", "overlay", "patch", "random-patch"], _method("Where the prompt goes.")
    ] = "pad",
    prompt_size: Annotated[int, _method("The border's or patch's width in pixels.", min=1)] = 30,
    init: Annotated[Literal["blank", "random"], _method("How the prompt starts.")] = "blank",
    loss: Annotated[Literal["joint", "ce"], _method("ce is plain cross-entropy.")] = "joint",
    alpha: Annotated[float, _method("The weight of the joint loss's discrepancy term.")] = 1.0,
    matching: Annotated[
        Literal["frequency", "random"], _method("vp: how ImageNet's classes are matched to yours.")
    ] = "frequency",
    class_text: Annotated[
        list[str] | None, _method("vp on CLIP: a class's phrase. Repeatable.", metavar="CLASS=TEXT")
    ] = None,
    learning_rate: Annotated[
        float | None, _method("The peak learning rate.", show_default="as published")
    ] = None,
    batch_size: Annotated[
        int | None, _method("Images a step.", show_default="as published")
    ] = None,
    seed: Annotated[int, _method("Seeds the split and the training.", min=0)] = 0,
    annotations: Annotated[
        Path | None, _data("Label tiles from a folder of QuPath's <slide_id>.geojson.")
    ] = None,
    background: Annotated[
        str | None, _data("The class of tiles that no annotation touches.", metavar="CLASS")
    ] = None,
    hold_out: Annotated[
        list[str] | None, _data("Test on this hospital. Repeatable.", metavar="SITE")
    ] = None,
    split_column: Annotated[
        str | None, _data("Column of train, val and test.", metavar="NAME", show_default="split")
    ] = None,
    labels: table.LabelTable = None,
    slide_column: Annotated[
        str | None,
        _data("Column of image or slide ids.", "--image-column", "--slide-column", metavar="NAME"),
    ] = None,
    label_column: table.LabelColumn = None,
    patient_column: table.PatientColumn = None,
    site_column: table.SiteColumn = None,
    sheet: table.Sheet = None,
    slide_table: table.SlideTable = None,
    patient_pattern: table.PatientPattern = None,
    label_map: table.LabelMap = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"], typer.Option(help="auto is the fastest.")
    ] = "auto",
) -> None:
    """Adapt a frozen backbone to labelled images, with a visual prompt and a linear probe."""
    options: dict[str, Any] = locals() | {"class_text": _phrases(class_text or [])}
    from toolkit.models.movl.data.study import ImageSource
    from toolkit.models.movl.settings import MovlSettings
    from toolkit.models.movl.train import train_movl
    from toolkit.tables.columns import LabelOptions

    source = ImageSource(
        images=images,
        labels=labels,
        label_options=table.label_options(
            **{name: options[name] for name in LabelOptions.__dataclass_fields__}
        ),
        annotations=annotations,
        background=background,
        hold_out=hold_out or (),
    )
    settings = MovlSettings(**{name: options[name] for name in MovlSettings.__struct_fields__})
    metrics = train_movl(source, out, settings=settings, device=device)
    log.info(
        f"train: accuracy {metrics['accuracy']['mean']:.3f} on {metrics['n_images']['test']:,} "
        f"test images, from epoch {metrics['best_epoch']}. The run is in {out}."
    )


def _phrases(entries: list[str]) -> dict[str, str]:
    phrases: dict[str, str] = {}
    for entry in entries:
        name, _, text = (part.strip() for part in entry.partition("="))
        if not (name and text) or phrases.setdefault(name, text) != text:
            raise Refused(f"--class-text {entry!r}: write CLASS=TEXT, once for each class.")
    return phrases
