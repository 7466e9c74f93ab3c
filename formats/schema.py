"""The JSON Schemas, made from the readers' own types. `python -m formats.schema` writes them."""

from pathlib import Path
from typing import Any

import msgspec

from formats.files import write_json
from formats.inputs import Inputs
from formats.model import ModelMetadata
from formats.pack import Index
from formats.recipe import RecipeFile
from formats.records import Header, Outdated, Record, Removal, Roster, Tile
from formats.run import Metrics, RunHeader
from formats.version import MAJOR

FOLDER = Path(__file__).parent / "schemas"
DOCUMENTS = {
    "dataset": Header,
    "record": Record,
    "roster": Roster,
    "outdated": Outdated,
    "removal": Removal,
    "inputs": Inputs,
    "recipe": RecipeFile,
    "tile": Tile,
    "pack": Index,
    "model": ModelMetadata,
    "run": RunHeader,
    "metrics": Metrics,
}


def schema(kind: str) -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "required": ["format"],
        "properties": {"format": {"pattern": rf"^protobag-{kind}/{MAJOR}\.[0-9]+$"}},
        **msgspec.json.schema(DOCUMENTS[kind]),
    }


if __name__ == "__main__":
    for name in DOCUMENTS:
        write_json(FOLDER / f"{name}.schema.json", schema(name))
