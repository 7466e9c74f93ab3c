"""Checking where a pack or a packed run goes, and the keys that encrypt and sign it."""

import logging
from pathlib import Path

import msgspec

from formats import envelope
from formats.encryption import is_encrypted
from formats.envelope import Seal
from formats.errors import Refused
from formats.pack import Site
from toolkit.packs.options import PackOptions
from toolkit.paths import as_paths, optional_path

log = logging.getLogger(__name__)


def seal_for(out: Path, kind: str, options: PackOptions) -> Seal:
    """Refuse a wrong `--out`, site or key before any work."""
    try:
        msgspec.convert(options.site or None, Site | None)
    except msgspec.ValidationError as error:
        raise Refused(
            f"--site {options.site!r} has a slash, or over 100 characters. Choose another name."
        ) from error
    to = as_paths(options.to)
    if is_encrypted(out):
        if not to:
            raise Refused(
                f"{out} is encrypted, and this call would leave it readable. Add --to KEY, or "
                "choose another --out."
            )
    elif out.exists() and not envelope.has_kind(out, kind):
        what = "packed run" if kind == "model" else kind
        raise Refused(f"{out} exists and is not an earlier {what}. Choose another --out.")
    if options.sign is not None and not options.site and kind == "pack":
        log.warning("With no --site, the receiver must list your key under the site's pseudonym.")
    return Seal.of(to, optional_path(options.sign))


def describe_seal(seal: Seal) -> str:
    count = len(seal.recipients)
    keys = "1 key" if count == 1 else f"{count} keys"
    encrypted = f"encrypted to {keys}" if count else "not encrypted"
    return f"{encrypted} and {'signed' if seal.signing_key else 'not signed'}"
