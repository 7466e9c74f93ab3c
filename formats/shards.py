"""WebDataset shards: tar files of an image and a JSON document for each tile."""

import functools
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from formats.errors import SlideError
from formats.files import atomic
from formats.recipe import Codec
from formats.records import Tile, slide_key
from formats.tensors import Array

_BLOCK = tarfile.BLOCKSIZE
_NAME, _SIZE, _CHECKSUM = slice(0, 100), slice(124, 135), slice(148, 156)
_decode_tile = msgspec.json.Decoder(Tile).decode


@dataclass(frozen=True)
class Tiles:
    """Encoded images, and their top left corners (n × 2) in level-0 pixels."""

    images: list[bytes]
    coords: Array


def write_shard(
    path: Path, tiles: Iterable[tuple[int, int, bytes]], *, slide_id: str, extent: int, codec: Codec
) -> int:
    """Write (x, y, image) samples and count them. The same tiles always give the same bytes."""
    key, suffix, count = slide_key(slide_id), "jpg" if codec == "jpeg" else "png", 0
    with atomic(path, sync=False) as temporary, temporary.open("wb", buffering=1 << 20) as file:
        for x, y, image in tiles:
            document = msgspec.json.encode(Tile(slide_id=slide_id, x=x, y=y, extent=extent))
            file.writelines(_member(f"{key}_{x}_{y}.{suffix}", image))
            file.writelines(_member(f"{key}_{x}_{y}.json", document))
            count += 1
        file.write(bytes(2 * _BLOCK))
    return count


def read_shard(path: Path) -> Tiles:
    images, coords = [], []
    try:
        for name, data in _members(path.read_bytes()):
            if name.endswith(b".json"):
                tile = _decode_tile(data)
                coords.append((tile.x, tile.y))
            elif name.endswith((b".jpg", b".png")):
                images.append(data)
        corners = np.array(coords, np.int64).reshape(-1, 2)
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise SlideError(f"{path} is not a tile shard ({error}). Tile it again.") from error
    if len(images) != len(coords):
        raise SlideError(f"{path} has an image without its JSON document. Tile it again.")
    return Tiles(images, corners)


# `tarfile` spends longer on a header than a GPU does on a tile, so we fill in a template.
@functools.cache
def _template() -> tuple[bytes, int]:
    header = bytearray(tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT))
    header[_SIZE], header[_CHECKSUM] = bytes(11), b" " * 8
    return bytes(header), sum(header)


def _member(name: str, data: bytes) -> tuple[bytearray, bytes, bytes]:
    template, checksum = _template()
    header, label, size = bytearray(template), name.encode(), b"%011o" % len(data)
    header[: len(label)], header[_SIZE] = label, size
    header[_CHECKSUM] = b"%06o\0 " % (checksum + sum(label) + sum(size))
    return header, data, bytes(-len(data) % _BLOCK)


def _members(archive: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while name := (header := archive[start : start + _BLOCK])[_NAME].rstrip(b"\0"):
        size = int(header[_SIZE], 8)
        if size < 0:
            raise ValueError("a member has a negative size")
        yield name, archive[start + _BLOCK : start + _BLOCK + size]
        start += _BLOCK + size + -size % _BLOCK
