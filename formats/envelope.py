"""A file for sending: safetensors in one pass, with a checksum, a signature and encryption."""

import hashlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, Self, cast

import msgspec
import numpy as np
from msgspec import Meta, Struct

from formats import signatures
from formats.encryption import Decrypted, encrypt, is_encrypted
from formats.errors import Refused
from formats.files import atomic
from formats.keys import Keyring, keyring, private_key, public_keys
from formats.records import Count
from formats.signatures import Signature
from formats.tensors import DTYPES, MAX_HEADER_BYTES, Array, Tensors, opens_with_tag
from formats.version import check_tag, tag

CHECKSUM, SIGNATURE = "sha256", "signature"
CHECKSUM_BYTES, SIGNATURE_BYTES = 32, 512
_CHUNK = 1 << 22
_TypeName = Literal[
    "BOOL", "U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64", "F16", "F32", "F64"
]


class Place(Struct, frozen=True):
    """A tensor's entry in the header."""

    dtype: _TypeName
    shape: Annotated[tuple[Count, ...], Meta(max_length=8)]
    data_offsets: tuple[Count, Count]

    @property
    def type(self) -> np.dtype[np.generic]:
        return np.dtype(DTYPES[self.dtype])


@dataclass(frozen=True)
class Outgoing:
    """A tensor to write, whose rows come in `pieces`."""

    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    pieces: Iterable[Array]

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(array.dtype, array.shape, [array])


@dataclass(frozen=True)
class Seal:
    """The public keys to encrypt to, and the private key to sign with."""

    recipients: Sequence[str] = ()
    signing_key: bytes | None = field(default=None, repr=False)

    @classmethod
    def of(cls, to: Sequence[Path], sign: Path | None) -> Self:
        recipients = list(dict.fromkeys(key for path in to for key in public_keys(path)))
        if sign is None:
            return cls(recipients)
        signatures.require_ssh_keygen()
        return cls(recipients, private_key(sign, "--sign"))


def write(
    path: Path,
    kind: str,
    tensors: Mapping[str, Outgoing],
    seal: Seal,
    *,
    checksum: bool = True,
    site: str | None = None,
) -> None:
    """Write tensors as they come. A signed file always has a checksum."""
    # The library's order, which aligns each tensor: the widest type first, then by name.
    ordered = dict(sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))
    trailer = {SIGNATURE: SIGNATURE_BYTES} if seal.signing_key else {}
    if checksum or trailer:
        trailer[CHECKSUM] = CHECKSUM_BYTES
    described = ordered | {name: Outgoing.of(np.empty(n, np.uint8)) for name, n in trailer.items()}

    def body() -> Iterator[bytes]:
        yield _header({"format": tag(kind)} | ({"site": site} if site else {}), described)
        for tensor in ordered.values():
            yield from (piece.tobytes() for piece in tensor.pieces)

    def whole() -> Iterator[bytes]:
        total = hashlib.sha256()
        for piece in body():
            total.update(piece)
            yield piece
        if seal.signing_key:
            text = signatures.sign(total.hexdigest(), seal.signing_key)
            total.update(padded := text.ljust(SIGNATURE_BYTES, b"\n"))
            yield padded
        if trailer:
            yield total.digest()

    with atomic(path) as temporary, temporary.open("wb", buffering=_CHUNK) as file:
        if seal.recipients:
            encrypt(whole(), file, seal.recipients)
        else:
            file.writelines(whole())


def _header(metadata: dict[str, str], tensors: Mapping[str, Outgoing]) -> bytes:
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        kind, size = tensor.dtype.kind.upper(), tensor.dtype.itemsize
        start, end = end, end + size * math.prod(tensor.shape)
        dtype = cast(_TypeName, "BOOL" if kind == "B" else f"{kind}{8 * size}")
        header[name] = Place(dtype, tensor.shape, (start, end))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def open_plain(path: Path, keys: Keyring) -> BinaryIO:
    """A file's contents, decrypted if need be."""
    return cast(BinaryIO, Decrypted(path, keys)) if is_encrypted(path) else path.open("rb")


def has_kind(path: Path, kind: str) -> bool:
    """Whether a file opens with this kind's tag. An encrypted one needs its key."""
    if not path.is_file():
        return False
    with open_plain(path, keyring()) as file:
        return opens_with_tag(file, kind)


def stamp(path: Path) -> str:
    """Changes when a pack does, and needs no key: its end is a checksum, or age's last tag."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - CHECKSUM_BYTES, 0))
        return file.read().hex()


class Envelope:
    """A file that has been read once, from end to end. The tensors in `skip` are not kept.

    `intact` is whether it matches its checksum. Nothing vouches for `signature` yet.
    """

    def __init__(self, path: Path, kind: str, *, skip: Collection[str] = ()) -> None:
        self.path, self.keys, self.encrypted = path, keyring(), is_encrypted(path)
        self.tensors: Tensors = {}
        self._total, before = hashlib.sha256(), {}
        with open_plain(path, self.keys) as file:
            self._read_header(file, kind)
            for name, place in self.places.items():
                before[name] = self._total.hexdigest()
                self._read_tensor(file, name, place, keep=name not in skip)
            if file.read(1):
                raise self.damaged("it goes on after its last tensor")
        checksum, text = (self.tensors.pop(name, None) for name in (CHECKSUM, SIGNATURE))
        self.checksum = None if checksum is None else checksum.tobytes().hex()
        names = list(self.places)
        self.intact = names[-1:] == [CHECKSUM] and self.checksum == before[CHECKSUM]
        self.signature = None
        if text is not None:
            if names[-2:] != [SIGNATURE, CHECKSUM] or text.nbytes != SIGNATURE_BYTES:
                raise self.damaged("its signature is out of place")
            armour = text.tobytes().decode(errors="replace").rstrip("\n") + "\n"
            self.signature = Signature(of=before[SIGNATURE], text=armour)

    def damaged(self, cause: object) -> Refused:
        return Refused(
            f"{self.path} is damaged or cut off: {cause}. Ask its sender for a new copy."
        )

    def _read_header(self, file: BinaryIO, kind: str) -> None:
        size = int.from_bytes(prefix := file.read(8), "little")
        if size > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than {MAX_HEADER_BYTES} bytes")
        self._total.update(prefix + (text := file.read(size)))
        try:
            header = msgspec.json.decode(text, type=dict[str, object])
            self.metadata = msgspec.convert(header.pop("__metadata__", {}), dict[str, str])
            check_tag(self.metadata.get("format"), kind, self.path)
            places = msgspec.convert(header, dict[str, Place])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.damaged(error) from error
        self.places = dict(sorted(places.items(), key=lambda item: item[1].data_offsets))
        self.start, end = 8 + size, 0
        for name, place in self.places.items():
            start, end = end, end + place.type.itemsize * math.prod(place.shape)
            is_absurd = math.prod(n or 1 for n in place.shape) >= 1 << 48  # even if it is empty
            if place.data_offsets != (start, end) or is_absurd:
                raise self.damaged(f"the tensor {name!r:.40} does not fit its place")
        if self.start + end > self.path.stat().st_size:
            raise self.damaged("its header lists more bytes than it has")

    def _read_tensor(self, file: BinaryIO, name: str, place: Place, *, keep: bool) -> None:
        size = place.data_offsets[1] - place.data_offsets[0]
        data = np.empty(size if keep else min(size, _CHUNK), np.uint8)
        for done in range(0, size, _CHUNK):
            chunk = data[done if keep else 0 :][: min(size - done, _CHUNK)].data
            if file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                raise self.damaged("it ends early")
            self._total.update(chunk)
        if keep:
            self.tensors[name] = data.view(place.type).reshape(place.shape)
