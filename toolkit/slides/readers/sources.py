"""The bytes of a slide's file, by offset: on disk, or in a bucket."""

import os
from collections.abc import Iterable
from typing import Protocol

from formats.storage.ranges import ObjectFile


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


class LocalSource:
    """It does not own the open file."""

    def __init__(self, file: _HasDescriptor) -> None:
        self._descriptor = file.fileno()
        self.size = os.fstat(self._descriptor).st_size

    def pread(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """The kernel reads ahead by itself."""


Source = LocalSource | ObjectFile


def source_of(file: _HasDescriptor) -> Source:
    return file if isinstance(file, ObjectFile) else LocalSource(file)
