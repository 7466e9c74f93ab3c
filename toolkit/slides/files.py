"""A slide, before it is opened."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SlideFiles:
    """`files[0]` is the one to open. A file's further scenes name its first in `scene_of`.

    `listed_mpp` is its scale in a table of paths or, as text, what is wrong with that cell.
    """

    slide_id: str
    files: tuple[Path, ...]
    scene: int = 0
    scene_of: str | None = None
    listed_mpp: float | str | None = None
