"""`pack` and `merge`."""

from pathlib import Path
from typing import Any

from formats.errors import Refused
from formats.run import is_run, read_model
from toolkit.batch.runner import Summary
from toolkit.packs import merging
from toolkit.packs.options import PackOptions
from toolkit.packs.packing import pack_bags, pack_model
from toolkit.paths import Paths, StrPath, as_paths
from toolkit.tables.options import LabelOptions, Renames, TableSource
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.options import refuse_input_as_output


@takes_options(PackOptions, LabelOptions, but=("split_column",))
def pack(
    bags: StrPath,
    out: StrPath,
    *,
    labels: TableSource | None = None,
    label_options: LabelOptions | None = None,
    **options: Any,
) -> Path | None:
    """Write bags, or a run's model alone, as one file to send to another site.

    With `labels`, only the slides that have a label there are sent. For bags it returns the path
    of the look-up table, which stays with the sender.
    """
    label_options = with_options(label_options or LabelOptions(), options)
    packing = with_options(PackOptions(), options)
    if not is_run(Path(bags)):
        return pack_bags(Path(bags), Path(out), labels, label_options, packing)
    if labels is not None or packing.keep_ids or label_options != LabelOptions():
        raise Refused(f"{bags} is a run, and is packed without slides. Leave out their options.")
    pack_run(bags, out)
    return None


def pack_run(run: StrPath, out: StrPath) -> None:
    """Write a run's model alone, with no ids, paths or times."""
    pack_model(read_model(Path(run)), Path(out))


def merge(
    inputs: Paths,
    out: StrPath,
    *,
    label_map: Renames | None = None,
    assume_compatible: bool = False,
    prune: bool = False,
) -> Summary:
    """Join packs and bag datasets into one. A pack's slides and patients become `site/id`.

    A site's newer pack replaces its older one in `out`. Other earlier inputs stay, unless `prune`.
    """
    paths, options = as_paths(inputs), LabelOptions(label_map=label_map or {})
    refuse_input_as_output(paths, Path(out))
    return merging.merge(
        paths, Path(out), options, assume_compatible=assume_compatible, prune=prune
    )
