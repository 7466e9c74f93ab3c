"""Slides to tiles, features, prototype bags and slide classifiers.

Each step is a function here, and is imported when it is first used. See docs/python.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from formats.errors import Refused as Refused
    from formats.recipe import Tiling as Tiling
    from toolkit.batch.sharding import Shard as Shard
    from toolkit.cohort.columns import LabelOptions as LabelOptions
    from toolkit.cohort.folds import Protocol as Protocol
    from toolkit.embedding.step import embed as embed
    from toolkit.exchange.exporting import export as export
    from toolkit.exchange.importing import import_features as import_features
    from toolkit.inspection import inspect as inspect
    from toolkit.inspection import verify as verify
    from toolkit.loading import load_bags as load_bags
    from toolkit.models.compare import compare as compare
    from toolkit.models.runs import pack_run as pack_run
    from toolkit.models.settings import settings_for as settings_for
    from toolkit.models.study import Sources as Sources
    from toolkit.models.sweep import sweep as sweep
    from toolkit.models.train import train as train
    from toolkit.movl.data.study import ImageSource as ImageSource
    from toolkit.movl.settings import MovlSettings as MovlSettings
    from toolkit.movl.train import train_movl as train_movl
    from toolkit.prediction import predict as predict
    from toolkit.prototypes.step import cluster as cluster
    from toolkit.report.step import write_report as write_report
    from toolkit.sharing.merging import merge as merge
    from toolkit.sharing.packing import pack as pack
    from toolkit.slides.options import Reading as Reading
    from toolkit.tiling.step import tile as tile

_HOMES = {
    "Refused": "formats.errors",
    "Tiling": "formats.recipe",
    "Shard": "toolkit.batch.sharding",
    "Protocol": "toolkit.cohort.folds",
    "LabelOptions": "toolkit.cohort.columns",
    "embed": "toolkit.embedding.step",
    "export": "toolkit.exchange.exporting",
    "import_features": "toolkit.exchange.importing",
    "inspect": "toolkit.inspection",
    "verify": "toolkit.inspection",
    "load_bags": "toolkit.loading",
    "pack_run": "toolkit.models.runs",
    "settings_for": "toolkit.models.settings",
    "Sources": "toolkit.models.study",
    "train": "toolkit.models.train",
    "compare": "toolkit.models.compare",
    "sweep": "toolkit.models.sweep",
    "ImageSource": "toolkit.movl.data.study",
    "MovlSettings": "toolkit.movl.settings",
    "train_movl": "toolkit.movl.train",
    "predict": "toolkit.prediction",
    "cluster": "toolkit.prototypes.step",
    "write_report": "toolkit.report.step",
    "merge": "toolkit.sharing.merging",
    "pack": "toolkit.sharing.packing",
    "Reading": "toolkit.slides.options",
    "tile": "toolkit.tiling.step",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
