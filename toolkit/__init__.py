"""Slides to tiles, features, prototype bags and slide classifiers.

Each step is a function here, and is imported when it is first used. See docs/python.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

from toolkit.version import __version__ as __version__

if TYPE_CHECKING:
    from formats.errors import Refused as Refused
    from formats.recipe import Tiling as Tiling
    from toolkit.batch.sharding import Shard as Shard
    from toolkit.cohort.folds import Protocol as Protocol
    from toolkit.cohort.study import Sources as Sources
    from toolkit.embedding.step import embed as embed
    from toolkit.interop.exporting import export as export
    from toolkit.interop.importing import import_features as import_features
    from toolkit.models.mil.settings import settings_for as settings_for
    from toolkit.models.movl.data.study import ImageSource as ImageSource
    from toolkit.models.movl.settings import MovlSettings as MovlSettings
    from toolkit.models.movl.train import train_movl as train_movl
    from toolkit.models.runs import pack_run as pack_run
    from toolkit.packs.merging import merge as merge
    from toolkit.packs.packing import pack as pack
    from toolkit.prototypes.step import cluster as cluster
    from toolkit.report.step import write_report as write_report
    from toolkit.slides.options import Reading as Reading
    from toolkit.tables.columns import LabelOptions as LabelOptions
    from toolkit.tiling.step import tile as tile
    from toolkit.workflows.compare import compare as compare
    from toolkit.workflows.inspection import inspect as inspect
    from toolkit.workflows.inspection import verify as verify
    from toolkit.workflows.loading import load_bags as load_bags
    from toolkit.workflows.predict import predict as predict
    from toolkit.workflows.sweep import sweep as sweep
    from toolkit.workflows.train import train as train

_HOMES = {
    "Refused": "formats.errors",
    "Tiling": "formats.recipe",
    "Shard": "toolkit.batch.sharding",
    "Protocol": "toolkit.cohort.folds",
    "LabelOptions": "toolkit.tables.columns",
    "embed": "toolkit.embedding.step",
    "export": "toolkit.interop.exporting",
    "import_features": "toolkit.interop.importing",
    "inspect": "toolkit.workflows.inspection",
    "verify": "toolkit.workflows.inspection",
    "load_bags": "toolkit.workflows.loading",
    "pack_run": "toolkit.models.runs",
    "settings_for": "toolkit.models.mil.settings",
    "Sources": "toolkit.cohort.study",
    "train": "toolkit.workflows.train",
    "compare": "toolkit.workflows.compare",
    "sweep": "toolkit.workflows.sweep",
    "ImageSource": "toolkit.models.movl.data.study",
    "MovlSettings": "toolkit.models.movl.settings",
    "train_movl": "toolkit.models.movl.train",
    "predict": "toolkit.workflows.predict",
    "cluster": "toolkit.prototypes.step",
    "write_report": "toolkit.report.step",
    "merge": "toolkit.packs.merging",
    "pack": "toolkit.packs.packing",
    "Reading": "toolkit.slides.options",
    "tile": "toolkit.tiling.step",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
