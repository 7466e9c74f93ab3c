"""The heat maps that were asked for, and the folder that takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from formats.errors import Refused
from formats.files import refuse_foreign
from formats.version import tag

INDEX = "index.html"


@dataclass(frozen=True)
class HeatMaps:
    """Where to write them, and for which class. By default, the positive one.

    `model` tells a reader which run a page is from.
    """

    folder: Path
    for_class: str | None = None
    model: str = ""

    def check(self, classes: Sequence[str]) -> None:
        if self.for_class not in (None, *classes):
            raise Refused(
                f"The run has no class {self.for_class}. Choose from {', '.join(classes)}."
            )
        if self.folder.is_file():
            raise Refused(f"{self.folder} is a file. Give --heatmaps a folder.")
        # Annotations and pictures of slides go by the same names as the maps.
        for path in (*self.folder.glob("*.png"), *self.folder.glob("*.geojson")):
            refuse_others(path)
        refuse_others(self.folder / INDEX)


def refuse_others(path: Path) -> None:
    refuse_foreign(path, tag("heatmap").partition("/")[0], "heat map", "--heatmaps")
