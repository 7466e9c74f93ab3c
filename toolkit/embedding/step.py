"""The `embed` step."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from formats.dataset import DATA_FILES, Dataset, is_dataset, slide_folder
from formats.errors import Refused
from formats.recipe import (
    ENCODER_SAW,
    Embedding,
    Precision,
    Recipe,
    Tiling,
    changed_settings,
    differences,
)
from formats.records import Record
from formats.shards import Tiles
from formats.tensors import stream_features
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.isolation import Workers
from toolkit.batch.memory import release_freed_memory
from toolkit.batch.runner import WHOLE, Job, Outcome, SlideWork, Summary, dataset_jobs, run_batch
from toolkit.batch.sharding import Shard
from toolkit.slides.options import DEFAULT_READING, Reading
from toolkit.tiling.cut import cut_to_memory
from toolkit.tiling.jobs import slide_jobs
from toolkit.tiling.request import Request
from toolkit.tiling.slide_job import SlideJob

if TYPE_CHECKING:
    from toolkit.embedding.encoder import Encoder

log = logging.getLogger(__name__)


def embed(
    inputs: Sequence[Path],
    out: Path,
    *,
    encoder: "str | Encoder",
    precision: Precision,
    device: str,
    expected: Embedding | None = None,
    tiling: Tiling | None = None,
    reading: Reading = DEFAULT_READING,
    shard: Shard = WHOLE,
    workers: int | None = None,
) -> Summary:
    """Turn a tile dataset, or slides, into features. Both routes give the same ones.

    `tiling` and `reading` apply to slides. The encoder must be the `expected` one, if any.
    """
    dataset = _tile_dataset(inputs, tiling, reading)
    tiling = (dataset.recipe.tiling if dataset else tiling) or Tiling()
    jobs: list[Job[Any]] = (
        dataset_jobs(dataset) if dataset else slide_jobs(inputs, out, tiling, reading)
    )

    # One reader outruns many cores of an encoder, but not a GPU.
    cores = workers or cpu_count()
    readers = cores if device != "cpu" and Path("/dev/nvidiactl").exists() else 1 + cores // 8
    with ExitStack() as stack:
        pool = stack.enter_context(
            Workers(readers, warm=None if dataset else cut_to_memory, device=device)
        )
        # torch is slow to import: bad input has been refused, and the readers start meanwhile.
        from toolkit.embedding.engine import Engine
        from toolkit.embedding.registry import load_encoder

        model = load_encoder(encoder) if isinstance(encoder, str) else encoder
        saw = model.saw
        if expected:
            _require_same(model, expected)
        engine = stack.enter_context(
            Engine(model, size=tiling.size, device=device, precision=precision, threads=cores)
        )
        embedding = describe(model, engine.dim, precision)
        del model  # the engine has its own copy
        release_freed_memory()
        output = DatasetWriter(out, "features", Recipe(tiling=tiling, embedding=embedding))
        log.info(f"embed: {embedding.encoder} in {engine.precision} on {engine.device}")

        def write(parts: Iterable[Tiles], total: int, task: SlideWork) -> int:
            writer, name = task.writers[0], DATA_FILES["features"]
            pieces = ((part.images, part.coords) for part in parts)
            features = engine.embed(pieces, lambda tiles: task.advance(tiles, of=total))
            count = stream_features(writer.folder / name, features, engine.dim)
            if count:
                writer.add(name)
            return count

        def embed_slide(source: Record | Request, task: SlideWork) -> Outcome:
            if isinstance(source, Request):
                slide = SlideJob(source, task, pool)
                parts = pool.map(
                    cut_to_memory,
                    slide.parts(spread=engine.device == "cpu"),
                    ahead=max(pool.count // 2, 1),
                )
                outcome = slide.outcome(write(parts, slide.planned, task))
            else:
                assert dataset
                outcome = Outcome(write(dataset.tiles(source), source.n_tiles, task))
            outcome.details.update(device=engine.device, precision=engine.precision)
            tiled_in = dataset.path / slide_folder(source.slide_id) if dataset else None
            if saw and saw(source.slide_id, tiled_in or task.writers[0].folder):
                outcome.details[ENCODER_SAW] = 1
            return outcome

        return run_batch(
            "embed",
            jobs,
            embed_slide,
            [output],
            concurrency=engine.slides_at_once,
            shard=shard,
            inputs=inputs,
        )


def describe(encoder: "Encoder", dim: int, precision: Precision = "auto") -> Embedding:
    """What a recipe records of an encoder."""
    return Embedding(
        encoder=encoder.name,
        architecture=encoder.architecture,
        weights=encoder.weights,
        preprocessing=encoder.preprocessing,
        pooling=encoder.pooling,
        dim=dim,
        precision=precision,
    )


def _require_same(encoder: "Encoder", expected: Embedding) -> None:
    sides = {expected.encoder: expected, "this encoder": describe(encoder, expected.dim)}
    fingerprints = {name: Recipe(embedding=side).fingerprint() for name, side in sides.items()}
    if mismatch := differences(fingerprints):
        raise Refused(
            f"{encoder.name} is not the encoder that the run or recipe was made with:\n{mismatch}\n"
            "Give the original one with --encoder."
        )


def _tile_dataset(
    inputs: Sequence[Path], tiling: Tiling | None, reading: Reading
) -> Dataset | None:
    if not any(map(is_dataset, inputs)):
        return None
    if len(inputs) > 1:
        raise Refused("Give one tile dataset, or slides. Embed each further dataset by itself.")
    dataset = Dataset(inputs[0]).require("tiles")
    if reading != DEFAULT_READING:
        raise Refused(f"{dataset.path} is already tiled. Leave out the options for reading slides.")
    if tiling not in (None, dataset.recipe.tiling):
        sides = {str(dataset.path): dataset.recipe, "this call": Recipe(tiling=tiling)}
        raise Refused(
            f"{dataset.path} is already tiled, in another way:\n"
            f"{changed_settings(sides)}\n"
            "Leave out the tiling options, or embed the slides themselves."
        )
    return dataset
