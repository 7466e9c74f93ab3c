"""Keyed pseudonyms: the same from one pack to the next, and opaque without the sender's key."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from formats.errors import Refused
from formats.files import flush_to_disk

KEY_BYTES = 32
KEY_FILE = "protobag.key"
REAL_IDS = "none"  # the key id of a pack without pseudonyms


class Pseudonyms:
    def __init__(self, key_file: Path) -> None:
        try:
            if not key_file.exists():
                _create(key_file)
            self._key = bytes.fromhex(key_file.read_text())
        except OSError as error:
            raise Refused(
                f"The key {key_file} cannot be used ({error.strerror}). Choose a lasting, "
                "writable place with --key FILE."
            ) from error
        except ValueError:
            self._key = b""
        if len(self._key) != KEY_BYTES:
            raise Refused(
                f"{key_file} is not a key of {2 * KEY_BYTES} hexadecimal digits. Restore it from "
                "a backup: a new key would give every slide a new pseudonym."
            )

    @property
    def key_id(self) -> str:
        """Tells keys apart, and reveals nothing of them."""
        return self("key", "")

    def __call__(self, kind: str, name: str) -> str:
        code = hmac.digest(self._key, f"{kind}\0{name}".encode(), "sha256")
        return f"{kind}-{code[:10].hex()}"


def _create(key_file: Path) -> None:
    """Link a finished file into place, so that two first calls agree on one key."""
    key_file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=key_file.parent, prefix=".") as draft:  # mode 600
        print(secrets.token_hex(KEY_BYTES), file=draft, flush=True)
        flush_to_disk(Path(draft.name))
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, key_file)
