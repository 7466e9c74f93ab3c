"""Slides to tiles, features, prototype bags and slide classifiers.

Each command is a function here, and is imported when it is first used. See docs/python.md.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from toolkit.version import __version__ as __version__

if TYPE_CHECKING:
    from formats.errors import Refused as Refused
    from formats.recipe import Tiling as Tiling
    from toolkit.batch.sharding import Shard as Shard
    from toolkit.cohort.protocol import Protocol as Protocol
    from toolkit.cohort.sources import Sources as Sources
    from toolkit.embedding.from_module import as_encoder as as_encoder
    from toolkit.models.mil.heads import settings_for as settings_for
    from toolkit.models.movl.data.source import ImageSource as ImageSource
    from toolkit.models.movl.settings import MovlSettings as MovlSettings
    from toolkit.slides.options import Reading as Reading
    from toolkit.tables.options import LabelOptions as LabelOptions
    from toolkit.workflows.cluster import cluster as cluster
    from toolkit.workflows.compare import compare as compare
    from toolkit.workflows.demo import demo as demo
    from toolkit.workflows.doctor import doctor as doctor
    from toolkit.workflows.embed import embed as embed
    from toolkit.workflows.embed import encoders as encoders
    from toolkit.workflows.embed import fetch as fetch
    from toolkit.workflows.evaluate import evaluate as evaluate
    from toolkit.workflows.inspection import inspect as inspect
    from toolkit.workflows.inspection import verify as verify
    from toolkit.workflows.interop import export as export
    from toolkit.workflows.interop import import_features as import_features
    from toolkit.workflows.loading import load_bags as load_bags
    from toolkit.workflows.predict import Model as Model
    from toolkit.workflows.predict import load_model as load_model
    from toolkit.workflows.predict import predict as predict
    from toolkit.workflows.recipes import write_recipe as write_recipe
    from toolkit.workflows.removal import remove as remove
    from toolkit.workflows.report import write_report as write_report
    from toolkit.workflows.sharing import identify as identify
    from toolkit.workflows.sharing import merge as merge
    from toolkit.workflows.sharing import pack as pack
    from toolkit.workflows.sharing import pack_run as pack_run
    from toolkit.workflows.sweep import sweep as sweep
    from toolkit.workflows.tile import tile as tile
    from toolkit.workflows.train import train as train
    from toolkit.workflows.train_movl import train_movl as train_movl

_HOMES = {
    "Refused": "formats.errors",
    "Tiling": "formats.recipe",
    "Shard": "toolkit.batch.sharding",
    "Protocol": "toolkit.cohort.protocol",
    "Sources": "toolkit.cohort.sources",
    "settings_for": "toolkit.models.mil.heads",
    "ImageSource": "toolkit.models.movl.data.source",
    "MovlSettings": "toolkit.models.movl.settings",
    "Reading": "toolkit.slides.options",
    "LabelOptions": "toolkit.tables.options",
    "cluster": "toolkit.workflows.cluster",
    "compare": "toolkit.workflows.compare",
    "demo": "toolkit.workflows.demo",
    "doctor": "toolkit.workflows.doctor",
    "embed": "toolkit.workflows.embed",
    "evaluate": "toolkit.workflows.evaluate",
    "fetch": "toolkit.workflows.embed",
    "inspect": "toolkit.workflows.inspection",
    "verify": "toolkit.workflows.inspection",
    "export": "toolkit.workflows.interop",
    "import_features": "toolkit.workflows.interop",
    "load_bags": "toolkit.workflows.loading",
    "Model": "toolkit.workflows.predict",
    "load_model": "toolkit.workflows.predict",
    "predict": "toolkit.workflows.predict",
    "write_recipe": "toolkit.workflows.recipes",
    "encoders": "toolkit.workflows.embed",
    "as_encoder": "toolkit.embedding.from_module",
    "remove": "toolkit.workflows.removal",
    "write_report": "toolkit.workflows.report",
    "identify": "toolkit.workflows.sharing",
    "merge": "toolkit.workflows.sharing",
    "pack": "toolkit.workflows.sharing",
    "pack_run": "toolkit.workflows.sharing",
    "sweep": "toolkit.workflows.sweep",
    "tile": "toolkit.workflows.tile",
    "train": "toolkit.workflows.train",
    "train_movl": "toolkit.workflows.train_movl",
}
__all__ = sorted(_HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    from toolkit.workflows.keywords import for_python

    found = pkgutil.resolve_name(f"{_HOMES[name]}:{name}")
    globals()[name] = found if isinstance(found, type) else for_python(found)
    return globals()[name]
