"""age encryption as streams. Decrypted bytes stay in memory."""

import contextlib
import io
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from formats.errors import Refused
from formats.keys import KeyNeeded, Keyring

_MAGIC = b"age-encryption.org/v1\n"
_BLOCK = 1 << 18
# Threads that share a stream read a little out of order. More blocks are kept if they turn out to.
_BLOCKS_KEPT, _MOST_BLOCKS_KEPT = 32, 512


def is_encrypted(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def encrypt(pieces: Iterable[bytes], out: IO[bytes], recipients: Sequence[str]) -> None:
    import pyrage

    source = _Pieces(pieces)
    try:
        pyrage.encrypt_io(source, out, list(map(pyrage.ssh.Recipient.from_str, recipients)))
    except pyrage.EncryptError as error:
        raise source.error or OSError(str(error)) from None


class _Pieces(io.RawIOBase):
    """Pieces as a file. `error` keeps what the library would turn into text."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._piece = iter(pieces), io.BytesIO()
        self.error: BaseException | None = None

    def read(self, size: int = -1) -> bytes:
        try:
            while not (data := self._piece.read(size)):
                if (piece := next(self._pieces, None)) is None:
                    break
                self._piece = io.BytesIO(piece)
        except BaseException as error:
            self.error = error
            raise
        return data


class Decrypted(io.RawIOBase):
    """An encrypted file's contents. A seek far backwards decrypts from the start again."""

    def __init__(self, path: Path, keys: Keyring) -> None:
        self._pipe: IO[bytes] | None = None
        self._kept = _BLOCKS_KEPT
        if not keys.identities:
            raise KeyNeeded(
                f"{path} is encrypted. Give the private key that it was packed for with "
                "--identity KEY."
            )
        self._path, self._keys, self._position = path, keys.unlocked, 0
        self._restart()

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        assert whence == os.SEEK_SET
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer), 0
        while filled < len(view):
            number, offset = divmod(self._position, _BLOCK)
            if not (part := self._block(number)[offset : offset + len(view) - filled]):
                break
            view[filled : filled + len(part)] = part
            filled, self._position = filled + len(part), self._position + len(part)
        return filled

    def close(self) -> None:
        if self._pipe:
            self._pipe.close()  # which ends its thread
        self._blocks: deque[bytes] = deque(maxlen=self._kept)

    def _restart(self) -> None:
        self.close()
        ends, self._next = os.pipe(), 0
        self._pipe, self._failures = os.fdopen(ends[0], "rb"), list[BaseException]()
        arguments = self._path, self._keys, os.fdopen(ends[1], "wb", _BLOCK), self._failures
        threading.Thread(target=_decrypt, args=arguments, daemon=True).start()

    def _block(self, number: int) -> memoryview:
        if number < self._next - len(self._blocks):
            if self._next - number < _MOST_BLOCKS_KEPT:
                self._kept = min(4 * self._kept, _MOST_BLOCKS_KEPT)
            self._restart()
        while self._pipe and self._next <= number:
            block = self._pipe.read(_BLOCK)
            if len(block) < _BLOCK and self._failures:
                raise self._failures[0]
            self._blocks.append(block)
            self._next += 1
        return memoryview(self._blocks[number - self._next])


def _decrypt(path: Path, keys: list[bytes], pipe: IO[bytes], failures: list[BaseException]) -> None:
    """The library only pushes, so a thread and a pipe let the reader pull."""
    import pyrage

    with contextlib.suppress(BrokenPipeError), pipe:
        source = _Pieces(_blocks_of(path))
        try:
            pyrage.decrypt_io(source, pipe, list(map(pyrage.ssh.Identity.from_buffer, keys)))
        except Exception as error:  # handed to the reader, before the pipe's end wakes it
            failures.append(source.error or _explained(path, error))


def _blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            yield block


def _explained(path: Path, error: Exception) -> Refused:
    if "No matching keys" in str(error):
        return KeyNeeded(
            f"{path} was not encrypted for the key given with --identity. Give another, or ask "
            "its sender to pack it again with `--to` and your public key."
        )
    return Refused(
        f"{path} cannot be decrypted, and is damaged or cut off ({error}). Ask its sender for a "
        "new copy."
    )
