"""What a pack says about its patients, and under which key."""

from dataclasses import dataclass

from toolkit.paths import Paths, StrPath


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    """Ids become pseudonyms unless `keep_ids`. `keep_sites` sends each slide's own site.

    Prototypes of under `min_tiles` tiles are merged into their nearest, and smaller slides are
    left out. `exemplars` sends a guide's single tiles. The file is encrypted `to` public SSH keys,
    and `sign` is the sender's private one.
    """

    site: str | None = None
    key: StrPath | None = None
    keep_ids: bool = False
    keep_sites: bool = False
    min_tiles: int = 5
    exemplars: bool = False
    to: Paths = ()
    sign: StrPath | None = None
