"""`tile`."""

from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command

TILE = Command(
    "tile",
    "tile:tile",
    "Find tissue, and cut it into WebDataset tiles at a true scale.",
    {"SLIDES...": "Slide files, or folders of them."},
    {"Options": o.OUT_FOLDER, "Tiling": o.TILING, "Slides": o.READING, "Batch": o.BATCH},
    finish=output.status,
)
