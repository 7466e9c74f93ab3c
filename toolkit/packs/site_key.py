"""Where a site's pseudonym key is, and whether it is the one that the site used before."""

import logging
import os
from pathlib import Path

from formats.errors import Refused
from formats.pack import read_index
from formats.paths import in_bucket
from formats.records import slide_key
from toolkit.packs import lookup
from toolkit.packs.options import PackOptions
from toolkit.packs.pseudonyms import KEY_FILE, REAL_IDS, Pseudonyms
from toolkit.paths import optional_path
from toolkit.tables.ids import spelling_key

log = logging.getLogger(__name__)


def choose_key_file(bags: Path, options: PackOptions) -> Path:
    """Others may read a bucket, so the key and the look-up tables beside it are never there."""
    if (given := optional_path(options.key)) is not None:
        if in_bucket(given):
            raise Refused(f"--key {given} is in a bucket. Keep it on a disk of your own.")
        return given
    if not in_bucket(bags):
        return bags.resolve().parent / KEY_FILE
    home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return home / "protobag" / slide_key(spelling_key(options.site or "site")) / KEY_FILE


def refuse_second_key(site: str, key: Path, out: Path) -> None:
    """Catch a second key for one site here, and not weeks later where its packs meet."""
    own = Pseudonyms(key).key_id if key.exists() else None
    remedy = "A patient would get two pseudonyms. Pass the site's first key with --key FILE."
    for other in out.parent.glob(f"*{out.suffix}"):
        try:
            index = read_index(other)
        except (OSError, Refused):
            continue
        is_ours = spelling_key(index.site) == spelling_key(site)
        if is_ours and index.key_id not in (own, None, REAL_IDS):
            raise Refused(f"{other} is from the site {site}, and not from the key {key}. {remedy}")
    if own is None:
        beside = [folder for folder in key.parent.parent.glob("*/") if folder != key.parent]
        if tables := lookup.lookups_of_site(beside, site):
            log.warning(
                f"{tables[0]} shows that {site} has packed with another key before. {remedy}"
            )
