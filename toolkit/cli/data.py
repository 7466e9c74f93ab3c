"""Moving data and looking at it: `import`, `export`, `pack`, `merge`, `inspect` and the like."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from formats.errors import Refused
from toolkit.cli import label_options as table
from toolkit.cli import options as o
from toolkit.cli.logs import printable

Anything = Annotated[Path, typer.Argument(help="A dataset, a pack or a run.")]


def import_(
    files: Annotated[list[Path], typer.Argument(help=".h5 and .pt files, or folders of them.")],
    out: o.Out,
    encoder: Annotated[str, typer.Option(help="The name of the encoder that made them.")],
    mpp: Annotated[float | None, typer.Option(help="Microns per pixel of their tiles.")] = None,
    size: Annotated[int | None, typer.Option(help="Pixels a side of their tiles.")] = None,
    slide_mpp: Annotated[
        float | None, typer.Option(help="The slides' own scale, to convert coordinates.")
    ] = None,
    max_failed: o.MaxFailed = 0,
) -> None:
    """Bring in feature files of CLAM, TRIDENT or STAMP."""
    from toolkit.interop.importing import import_features

    summary = import_features(files, out, encoder=encoder, mpp=mpp, size=size, slide_mpp=slide_mpp)
    o.finish(summary, max_failed)


def export(
    dataset: Annotated[Path, typer.Argument(help="A feature dataset.")],
    to: Annotated[Literal["clam", "trident", "stamp"], typer.Option(help="Whose layout to write.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
) -> None:
    """Write features in the layout of CLAM, TRIDENT or STAMP."""
    from toolkit.interop import exporting

    if exporting.export(dataset, out, to=to):
        raise typer.Exit(1)


def pack(
    source: Annotated[Path, typer.Argument(help="A bag dataset, or a run.")],
    out: Annotated[Path, typer.Option(help="The file to send.")],
    labels: table.LabelTable = None,
    site: Annotated[str | None, typer.Option(help="Your site's name.")] = None,
    key: Annotated[
        Path | None,
        typer.Option(
            help="The pseudonym key, made once.", show_default="protobag.key beside SOURCE"
        ),
    ] = None,
    keep_ids: Annotated[bool, typer.Option("--keep-ids", help="Send real ids.")] = False,
    keep_sites: Annotated[
        bool, typer.Option("--keep-sites", help="Send the table's site column.")
    ] = False,
    min_tiles: Annotated[int, typer.Option(help="No vector stands for fewer tiles.", min=1)] = 5,
    exemplars: Annotated[
        bool, typer.Option("--exemplars", help="Send a guide's exemplars: single tiles' features.")
    ] = False,
    slide_column: table.SlideColumn = None,
    label_column: table.LabelColumn = None,
    patient_column: table.PatientColumn = None,
    site_column: table.SiteColumn = None,
    sheet: table.Sheet = None,
    slide_table: table.SlideTable = None,
    patient_pattern: table.PatientPattern = None,
    label_map: table.LabelMap = None,
) -> None:
    """Write bags, or a run's model alone, as one file to send to another site."""
    from toolkit.models.runs import is_run, pack_run

    if is_run(source):
        if labels or keep_ids:
            raise Refused(
                f"{source} is a run, and is packed without slides. Leave out their options."
            )
        pack_run(source, out)
        return
    from toolkit.packs import packing

    packing.pack(
        source,
        out,
        labels=labels,
        label_options=table.label_options(
            slide_column=slide_column,
            label_column=label_column,
            patient_column=patient_column,
            site_column=site_column,
            sheet=sheet,
            slide_table=slide_table,
            patient_pattern=patient_pattern,
            label_map=label_map,
        ),
        site=site,
        key=key,
        keep_ids=keep_ids,
        keep_sites=keep_sites or site_column is not None,
        min_tiles=min_tiles,
        exemplars=exemplars,
    )


def merge(
    inputs: Annotated[list[Path], typer.Argument(help="Packs and bag datasets.")],
    out: o.Out,
    label_map: table.LabelMap = None,
    assume_compatible: o.AssumeCompatible = False,
) -> None:
    """Join packs and bag datasets into one bag dataset."""
    from toolkit.packs import merging
    from toolkit.tables.columns import parse_label_map

    renames = parse_label_map(label_map)
    o.finish(merging.merge(inputs, out, label_map=renames, assume_compatible=assume_compatible), 0)


def inspect(
    path: Anything, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show what a dataset, pack or run holds, and how it was made."""
    from toolkit.workflows import inspection

    about = inspection.inspect(path)
    typer.echo(json.dumps(about, indent=2) if as_json else printable("\n".join(_outline(about))))


def verify(path: Anything) -> None:
    """Check that a dataset, pack or run is whole, and name each damaged slide."""
    from toolkit.workflows import inspection

    damage = inspection.verify(path)
    typer.echo(printable("\n".join(damage) or f"{path} is whole."))
    if damage:
        raise typer.Exit(1)


def report(
    paths: Annotated[list[Path], typer.Argument(help="A dataset, a pack, or one or more runs.")],
    out: Annotated[Path, typer.Option(help="The .html file to write.")],
    tissue: Annotated[
        list[Path] | None, typer.Option(help="Bags: their tiles or slides, for pictures.")
    ] = None,
    slide: Annotated[
        list[str] | None, typer.Option(help="Bags: a slide to draw.", show_default="the first 100")
    ] = None,
    labels: table.LabelTable = None,
    slide_column: table.SlideColumn = None,
    label_column: table.LabelColumn = None,
    site_column: table.SiteColumn = None,
) -> None:
    """Write one HTML page of pictures and figures, which opens offline."""
    from toolkit.report.step import write_report

    columns = table.label_options(
        slide_column=slide_column, label_column=label_column, site_column=site_column
    )
    write_report(
        paths, out, labels=labels, label_options=columns, tissue=tissue or (), pictured=slide or ()
    )


def _outline(values: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{name}:"
            yield from _outline(value, indent + "  ")
        elif value not in (None, [], (), {}):
            shown = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
            yield f"{indent}{name}: {shown}"
