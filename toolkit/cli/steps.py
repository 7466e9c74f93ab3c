"""The per-slide steps: `tile`, `embed`, `cluster`, and `fetch` for their weights."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from toolkit.batch.sharding import Shard
from toolkit.cli import options as o

Encoder = Annotated[
    str,
    typer.Option(
        help="resnet50-trunc, resnet18, resnet50, clip-vit-b32, clip-vit-l14, uni, uni2-h, "
        "virchow2, h-optimus-0, prov-gigapath, timm:NAME, open_clip:NAME/TAG, hf-hub:ORG/NAME, "
        "a folder, or a MoVL run."
    ),
]


def tile(
    slides: Annotated[list[Path], typer.Argument(help="Slide files, or folders of them.")],
    out: o.Out,
    mpp: o.Mpp = None,
    magnification: o.Magnification = None,
    size: o.Size = None,
    overlap: o.Overlap = None,
    min_tissue: o.MinTissue = None,
    max_tiles: o.MaxTiles = None,
    seed: o.TileSeed = None,
    codec: o.Codec = None,
    colour: o.Colour = None,
    reader: o.Reader = "auto",
    slide_mpp: o.SlideMpp = None,
    mpp_table: o.MppTable = None,
    regions: o.Regions = None,
    allow_enlarging: o.AllowEnlarging = False,
    shard: o.ShardText = "0/1",
    max_failed: o.MaxFailed = 0,
    workers: o.WorkerCount = None,
) -> None:
    """Find tissue and cut it into WebDataset tiles at a true scale."""
    tiling, reading = o.tiling_from(locals()), o.reading_from(locals())
    from toolkit.tiling import step

    summary = step.tile(
        slides, out, tiling=tiling, reading=reading, shard=Shard.parse(shard), workers=workers
    )
    o.finish(summary, max_failed)


def embed(
    inputs: Annotated[list[Path], typer.Argument(help="A tile dataset, or slides.")],
    out: o.Out,
    encoder: Encoder = "resnet50-trunc",
    device: o.Device = "auto",
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"],
        typer.Option(help="auto is the fastest that matches fp32 on this encoder."),
    ] = "auto",
    mpp: o.Mpp = None,
    magnification: o.Magnification = None,
    size: o.Size = None,
    overlap: o.Overlap = None,
    min_tissue: o.MinTissue = None,
    max_tiles: o.MaxTiles = None,
    seed: o.TileSeed = None,
    codec: o.Codec = None,
    colour: o.Colour = None,
    reader: o.Reader = "auto",
    slide_mpp: o.SlideMpp = None,
    mpp_table: o.MppTable = None,
    regions: o.Regions = None,
    allow_enlarging: o.AllowEnlarging = False,
    shard: o.ShardText = "0/1",
    max_failed: o.MaxFailed = 0,
    workers: o.WorkerCount = None,
) -> None:
    """Turn tiles into features. Slides are tiled on the fly, with no tiles on disk."""
    tiling, reading = o.tiling_from(locals()), o.reading_from(locals())
    from toolkit.embedding import step

    summary = step.embed(
        inputs,
        out,
        encoder=encoder,
        device=device,
        precision=precision,
        tiling=tiling,
        reading=reading,
        shard=Shard.parse(shard),
        workers=workers,
    )
    o.finish(summary, max_failed)


def cluster(
    features: Annotated[Path, typer.Argument(help="A feature dataset.")],
    out: o.Out,
    k: Annotated[
        list[str], typer.Option("--k", help="Prototypes a slide. 4,8 writes OUT/k4 and OUT/k8.")
    ] = ["8"],  # noqa: B006
    normalize: Annotated[bool, typer.Option(help="L2-normalise the features first.")] = False,
    guide: Annotated[
        Path | None, typer.Option(help="A run that picks telling tiles to join each bag.")
    ] = None,
    assume_compatible: o.AssumeCompatible = False,
    seed: Annotated[int, typer.Option(help="Seeds k-means.")] = 0,
    shard: o.ShardText = "0/1",
    max_failed: o.MaxFailed = 0,
    workers: o.WorkerCount = None,
) -> None:
    """Reduce each slide's features to a bag of k-means prototypes."""
    from toolkit.prototypes import step

    summary = step.cluster(
        features,
        out,
        k=o.whole_numbers(k),
        normalize=normalize,
        guide=guide,
        assume_compatible=assume_compatible,
        seed=seed,
        shard=Shard.parse(shard),
        workers=workers,
    )
    o.finish(summary, max_failed)


def fetch(
    encoders: Annotated[
        list[str] | None, typer.Argument(help="Encoders, as --encoder names them.")
    ] = None,
) -> None:
    """Download weights into HF_HOME ahead of time, for nodes without a network."""
    from toolkit.embedding.registry import load_encoder

    for name in encoders or ["resnet50-trunc"]:
        typer.echo(f"{name}  {load_encoder(name).weights}")
