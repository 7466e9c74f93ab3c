"""Versioned safetensors files."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from formats.errors import Refused
from formats.files import atomic, unnamed_file
from formats.paths import in_bucket
from formats.version import check_tag, tag

Array = NDArray[Any]
Tensors = dict[str, Array]

MAX_HEADER_BYTES = 1 << 16
_STREAM_HEADER_BYTES = 504
DTYPES = {"BOOL": "?"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


def encode(tensors: Mapping[str, Array], kind: str) -> bytes:
    contiguous = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    return save(contiguous, metadata={"format": tag(kind)})


def has_kind(path: Path, kind: str) -> bool:
    """Whether a file's header opens with this kind's tag, whether or not the rest is whole."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return opens_with_tag(file, kind)


def opens_with_tag(file: BinaryIO, kind: str) -> bool:
    return f'"protobag-{kind}/'.encode() in file.read(64)


def read(path: Path, kind: str, *, only: Collection[str] | None = None) -> Tensors:
    with path.open("rb") as data:
        if (header_bytes := int.from_bytes(data.read(8), "little")) > MAX_HEADER_BYTES:
            raise Refused(
                f"{path} is not a {kind} file, or is damaged: its header claims more than "
                f"{MAX_HEADER_BYTES} bytes. Check the path, or copy the file again."
            )
        try:
            with (
                _with_header(path, data, 8 + header_bytes) as local,
                safe_open(local, framework="numpy", backend="pread") as file,
            ):
                check_tag((file.metadata() or {}).get("format"), kind, path)
                layout = {name: file.get_slice(name) for name in file.offset_keys()}
                # numpy's own memory comes in huge pages, which fill far faster than the library's.
                arrays = {
                    name: np.empty(part.get_shape(), DTYPES[part.get_dtype()])
                    for name, part in layout.items()
                }
        except (SafetensorError, KeyError, ValueError) as error:
            raise Refused(f"{path} is damaged or cut off ({error}). Copy it again.") from error
        data.seek(8 + header_bytes)
        for name, array in list(arrays.items()):
            if only is not None and name not in only:
                data.seek(arrays.pop(name).nbytes, os.SEEK_CUR)
            elif data.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
                raise Refused(f"{path} changed while it was read. Try again once it is written.")
        return arrays


@contextlib.contextmanager
def _with_header(path: Path, data: BinaryIO, length: int) -> Iterator[Path]:
    """The library checks a header by name. For an object it gets that alone, and then a hole."""
    if not in_bucket(path):
        yield path
        return
    with unnamed_file() as local:
        data.seek(0)
        local.write_bytes(data.read(length))
        os.truncate(local, data.seek(0, os.SEEK_END))
        yield local


def stream_features(path: Path, pieces: Iterable[tuple[Array, Array]], dim: int) -> int:
    """Write (features, coords) pieces as they come, so that no slide has to fit in memory.

    The library writes whole tensors only. The format lets a header end in spaces, so we leave
    room for it and fill it in once the number of rows is known. Returns that number.
    """
    coords = [np.empty((0, 2), "<i8")]
    with atomic(path, sync=False) as temporary, temporary.open("wb") as file:
        file.seek(8 + _STREAM_HEADER_BYTES)
        for features, positions in pieces:
            file.write(np.ascontiguousarray(features, "<f4").data)
            coords.append(positions)
        file.write(np.concatenate(coords).astype("<i8").tobytes())
        n = sum(map(len, coords))
        split = 4 * n * dim
        header = {
            "__metadata__": {"format": tag("features")},
            "features": {"dtype": "F32", "shape": [n, dim], "data_offsets": [0, split]},
            "coords": {"dtype": "I64", "shape": [n, 2], "data_offsets": [split, split + 16 * n]},
        }
        file.seek(0)
        file.write(_STREAM_HEADER_BYTES.to_bytes(8, "little"))
        file.write(json.dumps(header).encode().ljust(_STREAM_HEADER_BYTES))
    return n
