"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from formats.errors import Refused
from toolkit.slides.options import ReaderName, Reading

if TYPE_CHECKING:
    from formats.recipe import Tiling
    from toolkit.batch.runner import Summary


def _in(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


def _tiling(text: str, default: object = None, **more: Any) -> Any:
    return _in("Tiling", text, show_default=default is not None and str(default), **more)


Out = Annotated[Path, typer.Option(help="The output folder. The same call resumes it.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda (every GPU) or cuda:N.")]
AssumeCompatible = Annotated[
    bool, typer.Option("--assume-compatible", help="Join imports whose scale is unknown.")
]

ShardText = Annotated[
    str, _in("Batch", "Do share I of N, counted from 0.", "--shard", metavar="I/N")
]
MaxFailed = Annotated[int, _in("Batch", "Exit with 0 if at most this many slides fail.", min=0)]
WorkerCount = Annotated[
    int | None, _in("Batch", "Cores to use.", min=1, show_default="all allowed")
]

Mpp = Annotated[float | None, _tiling("Microns per pixel of the tiles.", 0.5)]
Magnification = Annotated[float | None, _tiling("A spelling of --mpp: 20 is 0.5.", min=0.1)]
Size = Annotated[int | None, _tiling("Pixels a side.", 224)]
Overlap = Annotated[int | None, _tiling("Pixels that neighbours share.", 0)]
MinTissue = Annotated[float | None, _tiling("The least share of tissue in a tile.", 0.25)]
MaxTiles = Annotated[int | None, _tiling("Take a sample, spread over the tissue.")]
TileSeed = Annotated[int | None, _tiling("Seeds that sample.", 0)]
Codec = Annotated[Literal["jpeg", "png"] | None, _tiling("How tiles are encoded.", "jpeg")]
Colour = Annotated[
    Literal["scanner", "srgb"] | None, _tiling("srgb applies the slide's ICC profile.", "scanner")
]

Reader = Annotated[ReaderName, _in("Slides", "The library that reads pixels.")]
SlideMpp = Annotated[float | None, _in("Slides", "The scale of slides that state none.")]
MppTable = Annotated[Path | None, _in("Slides", "A table of slide_id and mpp. Overrides metadata.")]
Regions = Annotated[Path | None, _in("Slides", "A folder of <slide_id>.geojson to tile instead.")]
AllowEnlarging = Annotated[
    bool, _in("Slides", "Tile slides coarser than --mpp too.", "--allow-enlarging")
]


def tiling_from(options: dict[str, Any]) -> "Tiling | None":
    """The tiling that a command's options ask for, or None if they do not speak of it."""
    from formats.recipe import Tiling

    given = {name: options[name] for name in Tiling.__struct_fields__ if options[name] is not None}
    mpp = options["magnification"] and 10 / options["magnification"]
    if mpp and given.setdefault("mpp", mpp) != mpp:
        raise Refused("--mpp and --magnification disagree. Give one of them.")
    return Tiling(**given) if given else None


def reading_from(options: dict[str, Any]) -> Reading:
    return Reading(**{name: options[name] for name in Reading.__dataclass_fields__})


def finish(summary: "Summary", max_failed: int) -> None:
    if len(summary.failures) > max_failed:
        raise typer.Exit(1)


def whole_numbers(texts: list[str]) -> list[int]:
    """The values of a repeatable `--k`, each of which may be a list such as 4,8."""
    try:
        return [int(size) for size in ",".join(texts).split(",")]
    except ValueError:
        raise Refused(
            f"--k {' '.join(texts)} is not a whole number, or a list such as 4,8."
        ) from None
