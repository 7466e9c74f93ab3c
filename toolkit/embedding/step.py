"""The `embed` step."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import UNSET, structs

from formats.dataset import DATA_FILES, Dataset, is_dataset, slide_folder
from formats.errors import Refused
from formats.recipe import (
    ENCODER_SAW,
    Embedding,
    EmbeddingPrecision,
    Recipe,
    Tiling,
    changed_settings,
    differences,
)
from formats.records import Details, Record
from formats.shards import Tiles
from formats.tensors import stream_features
from formats.writer import DatasetWriter
from toolkit.batch.cpus import cpu_count
from toolkit.batch.isolation import Workers
from toolkit.batch.job import Job, Outcome, SlideWork, dataset_jobs
from toolkit.batch.memory import release_freed_memory
from toolkit.batch.runner import run_batch
from toolkit.batch.sharding import WHOLE, Shard
from toolkit.batch.summary import Summary
from toolkit.slides.options import DEFAULT_READING, Reading
from toolkit.tiling.cut import cut_to_memory
from toolkit.tiling.jobs import slide_jobs
from toolkit.tiling.plan import Plan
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
    precision: EmbeddingPrecision,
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

        model = (
            load_encoder(encoder).for_tiles(tiling.size) if isinstance(encoder, str) else encoder
        )
        saw = model.saw
        if expected:
            _require_same(model, expected)
        engine = stack.enter_context(
            Engine(model, size=tiling.size, device=device, precision=precision, threads=cores)
        )
        embedding = _continuing(out, describe(model, engine.dim, precision))
        del model  # the engine has its own copy
        release_freed_memory()
        output = DatasetWriter(out, "features", Recipe(tiling=tiling, embedding=embedding))
        proviso = ", for slides that are large enough and pass its check" * bool(engine.sample_size)
        log.info(f"embed: {embedding.encoder} in {engine.precision} on {engine.device}{proviso}")

        def write(
            parts: Iterable[Tiles], sample: list[bytes], total: int, task: SlideWork
        ) -> Outcome:
            writer, name = task.writers[0], DATA_FILES["features"]
            route = engine.route_for(sample)
            pieces = ((part.images, part.coords) for part in parts)
            features = engine.embed(pieces, lambda tiles: task.advance(tiles, of=total), route)
            count = stream_features(writer.folder / name, features, engine.dim)
            if count:
                writer.add(name)
            details: Details = {"device": engine.device, "precision": route.precision}
            return Outcome(count, details={**details, **route.errors})

        def embed_slide(source: Record | Request, task: SlideWork) -> Outcome:
            if isinstance(source, Request):
                slide = SlideJob(source, task, pool)
                plans = slide.parts(spread=engine.device == "cpu")
                sample = _cut_sample(plans, engine.sample_size, pool)
                parts = pool.map(cut_to_memory, plans, ahead=max(pool.count // 2, 1))
                written = write(parts, sample, slide.planned, task)
                outcome = slide.outcome(written.n_tiles)
                outcome.details.update(written.details)
            else:
                assert dataset
                sample = _stored_sample(dataset, source, engine.sample_size)
                outcome = write(dataset.tiles(source), sample, source.n_tiles, task)
            if "int8_tile_error" in outcome.details and outcome.details["precision"] != "int8":
                log.warning(
                    f"{source.slide_id} ran in {outcome.details['precision']}: in int8 its tiles "
                    f"would err by {outcome.details['int8_tile_error']:.1%} and their mean by "
                    f"{outcome.details['int8_mean_error']:.1%}."
                )
            tiled_in = dataset.path / slide_folder(source.slide_id) if dataset else None
            if saw and saw(source.slide_id, tiled_in or task.writers[0].folder):
                outcome.details[ENCODER_SAW] = 1
            return outcome

        summary = run_batch(
            "embed",
            jobs,
            embed_slide,
            [output],
            concurrency=engine.slides_at_once,
            shard=shard,
            inputs=inputs,
        )
    if precision == "int8":
        _log_precisions(summary.records)
    return summary


def _continuing(out: Path, embedding: Embedding) -> Embedding:
    """A dataset that release 1 began goes on as it was, without `model_args`."""
    begun = Dataset(out).recipe.embedding if embedding.model_args and is_dataset(out) else None
    if begun != structs.replace(embedding, model_args=UNSET) or begun is None:
        return embedding
    if embedding.model_args != "none":
        log.warning(
            f"{out} does not record its encoder's model_args, which are now "
            f"{embedding.model_args}. If they have changed since, embed into a new --out."
        )
    return begun


def _log_precisions(records: Iterable[Record]) -> None:
    used = Counter(record.details.get("precision") for record in records if record.status == "ok")
    total, others = used.total(), (f"{n} in {name}" for name, n in used.items() if name != "int8")
    log.info(", ".join([f"embed: {used['int8']} of {total} slides ran in int8", *others]) + ".")


def _spread(count: int, total: int) -> list[int]:
    """The numbers of `count` tiles at even distances, or none if the slide has no more."""
    return [(2 * n + 1) * total // (2 * count) for n in range(count)] if total > count else []


def _cut_sample(plans: list[Plan], count: int, pool: Workers) -> list[bytes]:
    if not (chosen := _spread(count, sum(len(plan.corners) for plan in plans))):
        return []
    corners = np.concatenate([plan.corners for plan in plans])[chosen]
    return list(pool.call(cut_to_memory, replace(plans[0], corners=corners)).images)


def _stored_sample(dataset: Dataset, record: Record, count: int) -> list[bytes]:
    if not (chosen := set(_spread(count, record.n_tiles))):
        return []
    images = (image for part in dataset.tiles(record) for image in part.images)
    return [image for number, image in enumerate(images) if number in chosen]


def describe(encoder: "Encoder", dim: int, precision: EmbeddingPrecision = "auto") -> Embedding:
    """What a recipe records of an encoder."""
    return Embedding(
        encoder=encoder.name,
        architecture=encoder.architecture,
        weights=encoder.weights,
        preprocessing=encoder.preprocessing,
        pooling=encoder.pooling,
        dim=dim,
        precision=precision,
        model_args=encoder.model_args or UNSET,
    )


def _require_same(encoder: "Encoder", expected: Embedding) -> None:
    sides = {expected.encoder: expected, "this encoder": describe(encoder, expected.dim)}
    fingerprints = {name: Recipe(embedding=side).comparable() for name, side in sides.items()}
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
