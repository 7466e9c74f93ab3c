"""What a slide model is trained on."""

from dataclasses import dataclass, field

from toolkit.paths import Paths
from toolkit.tables.options import LabelOptions, TableSource


@dataclass(frozen=True, kw_only=True)
class Sources:
    """`test` is an external set, labelled by `test_labels`, by itself, or else by `labels`."""

    inputs: Paths
    labels: TableSource | None = None
    label_options: LabelOptions = field(default_factory=LabelOptions)
    test: Paths = ()
    test_labels: TableSource | None = None
    assume_compatible: bool = False
