"""Several models at once. A small network keeps one core busy, so each gets a process."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import torch

from formats.errors import SlideError
from formats.model import ModelFile, ModelMetadata
from formats.tensors import Array
from toolkit.batch.cpus import cpu_count
from toolkit.batch.isolation import Workers
from toolkit.batch.memory import cache_budget
from toolkit.models.mil.batch import Instances
from toolkit.models.mil.ensemble import fit
from toolkit.models.mil.fit import TrainingSet
from toolkit.models.mil.heads import head_of
from toolkit.models.mil.settings import Settings
from toolkit.models.mil.slide_model import SlideModel

log = logging.getLogger(__name__)

# Work is counted in samples times epochs times networks, of which a core does some 10,000 a second.
# Less is done before a process has started. More needs checkpoints, which workers do not write.
LEAST_WORK_IN_ALL, MOST_WORK_OF_A_MODEL = 50_000, 1_000_000
LEAST_SAMPLES = 200  # fewer take as many steps, and nearly as long
WORKER_BYTES, COPIES_OF_THE_DATA = 400 << 20, 4


@dataclass(frozen=True)
class Fitting:
    """What `fit` needs for one model, whose name is that of its `checkpoint`."""

    metadata: ModelMetadata
    data: TrainingSet
    seed: Sequence[int]
    checkpoint: Path


def fit_all(
    fittings: Sequence[Fitting], device: torch.device
) -> Iterator[tuple[SlideModel, Array]]:
    """Each model with its learning curve, in turn. The number of cores does not change them."""
    done, count = 0, _workers_for(fittings) if device.type == "cpu" else 1
    if count > 1:
        log.info(f"train: {len(fittings)} models, {count} at a time")
        with Workers(count, warm=_fit_in_worker, device="cpu", timeout=0) as workers:
            try:
                packed = map(_packed, fittings)
                for file, curve in workers.map(_fit_in_worker, packed, ahead=count, writes=False):
                    _log(fittings[done])
                    yield SlideModel.load(file), curve
                    done += 1
            except SlideError:  # a worker died, as for memory: a true fault will show again below
                log.warning("A training process ended early. Going on with one model at a time.")
    for each in fittings[done:]:
        _log(each)
        yield fit(
            each.metadata, each.data, seed=each.seed, device=device, checkpoint=each.checkpoint
        )


def _log(fitting: Fitting) -> None:
    name, size = fitting.checkpoint.name, len(fitting.data.targets)
    log.info(f"train: {name}, on {size} {fitting.metadata.level}s")


def _workers_for(fittings: Sequence[Fitting]) -> int:
    if not fittings:
        return 1
    metadata, sizes = fittings[0].metadata, [len(each.data.targets) for each in fittings]
    settings = msgspec.convert(metadata.settings, Settings)
    passes = settings.epochs * settings.members
    if (
        not head_of(settings).fits_one_thread(on_bags=bool(metadata.recipe.clustering))
        or passes * sum(max(size, LEAST_SAMPLES) for size in sizes) < LEAST_WORK_IN_ALL
        or passes * max(sizes) > MOST_WORK_OF_A_MODEL
    ):
        return 1
    data = fittings[sizes.index(max(sizes))].data
    data_bytes = sum(data.load(at).vectors.nbytes for at in range(max(sizes)))
    room = cache_budget() // (WORKER_BYTES + COPIES_OF_THE_DATA * data_bytes)
    return min(cpu_count(), len(fittings), room)


def _packed(fitting: Fitting) -> Fitting:
    """With its samples in hand as arrays, which pickle far faster than tensors."""
    data = fitting.data
    samples = map(data.load, range(len(data.targets)))
    arrays = [(sample.vectors.numpy(), sample.counts.numpy()) for sample in samples]
    return dataclasses.replace(fitting, data=dataclasses.replace(data, load=partial(_at, arrays)))


def _at(arrays: Sequence[tuple[Array, Array]], index: int) -> Instances:
    return Instances(*map(torch.tensor, arrays[index]))


def _fit_in_worker(fitting: Fitting) -> tuple[ModelFile, Array]:
    torch.set_num_threads(1)
    model, curve = fit(
        fitting.metadata, fitting.data, seed=fitting.seed, device=torch.device("cpu")
    )
    return model.file(), curve
