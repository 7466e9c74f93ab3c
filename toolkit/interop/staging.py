"""Writing a file through a library that cannot be trusted with a full disk."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

Saver = Callable[[BinaryIO], None]


class _ErrorDeferringFile(io.FileIO):
    """HDF5 and torch turn a failed write into a RuntimeError, so they are not told of it."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0


def save_to_disk(path: Path, save: Saver) -> None:
    """Raises the OSError of the first write that failed."""
    with _ErrorDeferringFile(path, "w+") as file:
        try:
            save(file)
        finally:
            if file.error:
                raise file.error
        os.fsync(file.fileno())
