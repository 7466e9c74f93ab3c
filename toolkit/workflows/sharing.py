"""`pack`, `merge` and `identify`."""

from pathlib import Path
from typing import Any

import polars as pl

from formats.errors import Refused
from formats.run import is_run, read_model
from toolkit.batch.summary import Summary
from toolkit.packs import identifying
from toolkit.packs.model_packing import pack_model
from toolkit.packs.options import PackOptions
from toolkit.packs.packing import pack_bags
from toolkit.packs.pseudonyms import KEY_FILE
from toolkit.paths import Paths, StrPath, as_path, as_paths
from toolkit.tables.options import LabelOptions, Renames, TableSource
from toolkit.workflows.keywords import takes_options, with_options
from toolkit.workflows.options import refuse_input_as_output
from toolkit.workflows.sealed import opens_packs


@opens_packs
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
    if not is_run(as_path(bags)):
        return pack_bags(as_path(bags), as_path(out), labels, label_options, packing)
    if labels is not None or packing.keep_ids or label_options != LabelOptions():
        raise Refused(f"{bags} is a run, and is packed without slides. Leave out their options.")
    pack_run(bags, out, site=packing.site, to=packing.to, sign=packing.sign)
    return None


@opens_packs
def pack_run(
    run: StrPath,
    out: StrPath,
    *,
    site: str | None = None,
    to: Paths = (),
    sign: StrPath | None = None,
) -> None:
    """Write a run's model alone, with no ids, paths or times. `site` is whose signature it has."""
    pack_model(read_model(as_path(run)), as_path(out), PackOptions(site=site, to=to, sign=sign))


@opens_packs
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
    from toolkit.packs import merging  # `pack` has no use for the runner

    paths, options = as_paths(inputs), LabelOptions(label_map=label_map or {})
    refuse_input_as_output(paths, as_path(out))
    return merging.merge(
        paths, as_path(out), options, assume_compatible=assume_compatible, prune=prune
    )


def identify(table: StrPath, out: StrPath, *, key: StrPath = KEY_FILE) -> pl.DataFrame:
    """Write this site's rows of a table of predictions, with its own ids in place of pseudonyms.

    `key` is the key that `pack` used, with its look-up tables beside it.
    """
    return identifying.identify(as_path(table), as_path(out), as_path(key))
