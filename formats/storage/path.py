"""`s3://BUCKET/KEY` as a Path."""

import contextlib
import fnmatch
import hashlib
import io
import urllib.parse
from collections.abc import Iterator
from pathlib import PosixPath, PurePosixPath
from typing import Any, NoReturn, Self

from formats.errors import Refused
from formats.storage.client import Bucket, Stat, bucket
from formats.storage.ranges import ObjectFile

SCHEME = "s3://"


class BucketPath(PosixPath):
    """It shares Path's methods but none of its state, so that it cannot pass for a local file.

    A folder exists while an object is below it. Like `os.DirEntry`, a path that came from a
    listing remembers what that said.
    """

    __slots__ = ("_content", "_listed", "_pure", "_stat")
    _pure: PurePosixPath  # /BUCKET/KEY
    _listed: bool
    _stat: Stat | None
    _content: bytes | None

    def __new__(cls, pure: PurePosixPath, listed: bool = False, stat: Stat | None = None) -> Self:
        self = object.__new__(cls)
        parts: list[str] = []
        for part in pure.parts[1:]:
            if part != "..":
                parts.append(part)
            elif len(parts) > 1:  # nothing is above the bucket
                parts.pop()
        self._pure = PurePosixPath("/", *parts) if ".." in pure.parts else pure
        self._listed, self._stat, self._content = listed, stat, None
        return self

    def __init__(self, *_: object) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketPath, (self._pure, self._listed, self._stat)

    def __fspath__(self) -> NoReturn:
        raise Refused(
            f"{self} is in a bucket, and this must be a local path. Copy it, or name one."
        )

    def __getattr__(self, name: str) -> NoReturn:
        """Path's other methods, and `Path(this)`, come here for the state that they lack."""
        if name.startswith("_") and not name.startswith("__") and hasattr(PosixPath, name):
            self.__fspath__()
        raise AttributeError(name)

    def __str__(self) -> str:
        return SCHEME + str(self._pure)[1:]

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __hash__(self) -> int:
        return hash(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketPath) and self._pure == other._pure

    def __lt__(self, other: Any) -> bool:
        return bool(self.parts < other.parts)

    def __gt__(self, other: Any) -> bool:
        return bool(self.parts > other.parts)

    def __truediv__(self, name: Any) -> Self:
        return self.joinpath(name)

    def __rtruediv__(self, folder: Any) -> Self:
        return self

    @property
    def bucket(self) -> Bucket:
        return bucket(self._pure.parts[1])

    @property
    def key(self) -> str:
        return "/".join(self._pure.parts[2:])

    @property
    def parts(self) -> tuple[str, ...]:
        return SCHEME, *self._pure.parts[1:]

    @property
    def name(self) -> str:
        return self._pure.name

    @property
    def suffix(self) -> str:
        return self._pure.suffix

    @property
    def stem(self) -> str:
        return self._pure.stem

    @property
    def parent(self) -> Self:
        return type(self)(self._pure.parent) if self.key else self

    @property
    def parents(self) -> list[Self]:
        return [type(self)(pure) for pure in self._pure.parents[:-1]]

    def joinpath(self, *names: Any) -> Self:
        return type(self)(self._pure.joinpath(*names))

    def with_name(self, name: str) -> Self:
        return type(self)(self._pure.with_name(name))

    def with_suffix(self, suffix: str) -> Self:
        return type(self)(self._pure.with_suffix(suffix))

    def is_relative_to(self, other: Any, *_: Any) -> bool:
        return isinstance(other, BucketPath) and self._pure.is_relative_to(other._pure)

    def relative_to(self, *others: Any, **_: Any) -> Any:
        if not self.is_relative_to(others[0]):
            raise ValueError(f"{self} is not below {others[0]}")
        return PosixPath(self._pure.relative_to(others[0]._pure))

    def as_posix(self) -> str:
        return str(self)

    def as_uri(self) -> str:
        return SCHEME + urllib.parse.quote(str(self._pure)[1:])

    def is_absolute(self) -> bool:
        return True

    def absolute(self) -> Self:
        return self

    def expanduser(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def is_symlink(self) -> bool:
        return False

    def stat(self, **_: Any) -> Any:
        if not self.key:
            raise FileNotFoundError(str(self))
        return self._stat or self.bucket.stat(self.key)

    def is_file(self, **_: Any) -> bool:
        if self._listed:
            return self._stat is not None
        with contextlib.suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self, **_: Any) -> bool:
        if self._listed:
            return self._stat is None
        return any(self.bucket.walk(self.key)) or not self.key

    def exists(self, **_: Any) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Any:
        entries = sorted(self.bucket.entries(self.key).items())
        return (type(self)(self._pure / name, True, stat) for name, stat in entries)

    def glob(self, pattern: Any, **_: Any) -> Any:
        """Without `**`. A pattern that ends in a slash finds folders."""
        first, slash, rest = pattern.partition("/")
        if any(mark in first for mark in "*?["):
            found = [path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, first)]
            found = [path for path in found if path.is_dir()] if slash else found
        else:
            found = [path for path in [self / first] if rest or path.exists()]
        for path in found:
            yield from path.glob(rest) if rest else [path]

    def rglob(self, pattern: Any, **_: Any) -> Iterator[Self]:  # type: ignore[override]
        """Files only."""
        for key, stat in self.bucket.walk(self.key):
            path = type(self)(PurePosixPath("/", self.parts[1], key), True, stat)
            if path != self and fnmatch.fnmatchcase(path.name, pattern):
                yield path

    def pinned(self) -> Self:
        """This version of the object, which `stat` and `open` then need not ask for."""
        return type(self)(self._pure, True, self.stat())

    def fetched(self) -> Self:
        """This version of the object, held in memory for as long as the path is."""
        content, stat = self.bucket.read(self.key)
        held = type(self)(self._pure, True, stat)
        held._content = content
        return held

    def read_bytes(self) -> bytes:
        return self.bucket.read(self.key)[0] if self._content is None else self._content

    def read_text(self, encoding: str | None = None, errors: str | None = None, *_: Any) -> str:
        return self.read_bytes().decode(encoding or "utf-8", errors or "strict")

    def open(self, mode: str = "r", buffering: int = -1, *text: Any, **options: Any) -> Any:
        """For reading. `formats.files.atomic` writes."""
        if mode not in ("r", "rb"):
            self.__fspath__()
        file: Any
        if self._content is not None:
            file = io.BytesIO(self._content)
        else:
            file = ObjectFile(self.bucket, self.key, self.stat())
            file = io.BufferedReader(file) if buffering else file
        return file if mode == "rb" else io.TextIOWrapper(file, *text, **options)

    def write_bytes(self, data: Any) -> int:
        self.bucket.write(self.key, data, len(data), hashlib.sha256(data).hexdigest())
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, *_: Any, **__: Any) -> int:
        return self.write_bytes(data.encode(encoding or "utf-8"))

    def replace(self, target: Any) -> Any:
        """Within one bucket. The target appears whole, and then this object goes."""
        self.bucket.move(self.key, target.key)
        return target

    def unlink(self, missing_ok: bool = False) -> None:
        self.bucket.delete([self.key])

    def mkdir(self, mode: int = 0, parents: bool = False, exist_ok: bool = False) -> None:
        pass

    def rmdir(self) -> None:
        pass
