"""An object as a seekable file, read by ranges."""

import io
import os
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from formats.storage.client import Bucket, Stat

_BLOCK = 8 << 10
_GAP_BLOCKS = 4  # fetching so little between two ranges is cheaper than a request
_FIRST_READ_AHEAD, _LARGEST_REQUEST = 32 << 10, 4 << 20
_REQUESTS_AT_ONCE = 16
CACHE_BYTES = 48 << 20


class ObjectFile(io.RawIOBase):
    """Every range is of the version in `stat`, so two versions are never mixed. For one thread."""

    def __init__(self, bucket: Bucket, key: str, stat: Stat) -> None:
        self.name, self.size = f"s3://{bucket.name}/{key}", stat.st_size
        self._bucket, self._key, self._etag = bucket, key, stat.etag
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._position, self._fetched_to, self._ahead = 0, -1, _FIRST_READ_AHEAD

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = int(offset) + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(f"{self.name} has no byte {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Reading on from where the last fetch ended doubles how far ahead the next one goes."""
        view = memoryview(buffer).cast("B")
        count = max(min(len(view), self.size - self._position), 0)
        for at in range(0, count, CACHE_BYTES // 4):
            start, length = self._position + at, min(CACHE_BYTES // 4, count - at)
            if missing := [n for n in self._under(start, length) if n not in self._blocks]:
                goes_on = 0 <= missing[0] * _BLOCK - self._fetched_to <= _GAP_BLOCKS * _BLOCK
                self._ahead = (
                    min(2 * self._ahead, CACHE_BYTES // 3) if goes_on else _FIRST_READ_AHEAD
                )
                self.prefetch([(start, max(length, self._ahead))])
            view[at : at + length] = self.pread(start, length)
        self._position += count
        return count

    def readall(self) -> bytes:
        return self.read(max(self.size - self._position, 0)) or b""

    def close(self) -> None:
        self._blocks.clear()
        super().close()

    def pread(self, offset: int, length: int) -> bytes:
        self.prefetch([(offset, length)])
        data = b"".join(self._blocks[number] for number in self._under(offset, length))
        return data[offset % _BLOCK :][:length]

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch (offset, length) ranges side by side, with those that nearly touch as one."""
        runs: list[list[int]] = []
        numbers = {n for offset, length in ranges for n in self._under(int(offset), int(length))}
        for number in sorted(numbers):
            if number in self._blocks:
                self._blocks.move_to_end(number)
                continue
            first, last = runs[-1] if runs else (0, -_GAP_BLOCKS - 2)
            if number - last <= _GAP_BLOCKS + 1 and (number - first) * _BLOCK < _LARGEST_REQUEST:
                runs[-1][1] = number
            else:
                runs.append([number, number])
        if not runs:
            return
        wanted = sum(last - first + 1 for first, last in runs) + len(numbers)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            for (first, _), data in zip(runs, threads.map(self._fetch, runs), strict=True):
                for at in range(0, len(data), _BLOCK):
                    self._blocks[number := first + at // _BLOCK] = data[at : at + _BLOCK]
                    self._blocks.move_to_end(number)
        self._fetched_to = (runs[-1][1] + 1) * _BLOCK
        while len(self._blocks) > max(CACHE_BYTES // _BLOCK, wanted):
            self._blocks.popitem(last=False)

    def write_fetched(self, target: Path) -> None:
        """A local file of the same size, with holes for what has not been fetched."""
        with target.open("wb") as file:
            file.truncate(self.size)
            for number, block in self._blocks.items():
                file.seek(number * _BLOCK)
                file.write(block)

    def _under(self, offset: int, length: int) -> range:
        end = min(offset + length, self.size)
        return range(offset // _BLOCK, -(-end // _BLOCK) if end > offset else 0)

    def _fetch(self, run: list[int]) -> bytes:
        end = min((run[1] + 1) * _BLOCK, self.size)
        return self._bucket.read_range(self._key, run[0] * _BLOCK, end, self._etag)
