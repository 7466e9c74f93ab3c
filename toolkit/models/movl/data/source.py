"""What MoVL is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from toolkit.paths import StrPath
from toolkit.tables.options import LabelOptions, TableSource


@dataclass(frozen=True, kw_only=True)
class ImageSource:
    """A folder of images, a MedMNIST file, or a tile dataset.

    `annotations` is a folder of annotation files, and `background` the class of unannotated
    tiles. `hold_out` names the hospitals to test on.
    """

    images: StrPath
    labels: TableSource | None = None
    label_options: LabelOptions = field(default_factory=LabelOptions)
    annotations: StrPath | None = None
    background: str | None = None
    hold_out: Sequence[str] = ()
