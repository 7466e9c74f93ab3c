"""Every request to an object store. obstore pages listings, retries, and uploads in parts."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import IO, TYPE_CHECKING, Any

from formats.errors import Refused, StorageError

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Store

_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 8 << 20, 10_000, 4
_LARGEST_COPY = 5 << 30  # the service copies nothing larger
_ATTEMPTS = 11
# Without one of these sets, the library would ask the instance metadata service unbidden.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_METADATA_ENDPOINT",),
)
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


class Changed(OSError):
    """The object is not the version that a request named."""


@dataclass(frozen=True)
class Stat:
    """What a listing says of an object, named as in `os.stat_result`. `etag` is its version."""

    st_size: int
    st_mtime: float
    etag: str

    @property
    def st_mtime_ns(self) -> int:
        return int(self.st_mtime) * 10**9  # only a listing tells fractions of a second

    @classmethod
    def of(cls, meta: "ObjectMeta") -> "Stat":
        return cls(meta["size"], meta["last_modified"].timestamp(), meta["e_tag"] or "")


class Bucket:
    def __init__(self, name: str, settings: Mapping[str, str]) -> None:
        self.name, self._has_written = name, False
        anonymous = settings.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true")
        if not anonymous and not any(all(map(settings.get, names)) for names in _CREDENTIALS):
            raise Refused(
                f"s3://{name} needs credentials, and the AWS_* variables give none. Set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a "
                "public bucket. docs/storage.md says how to use a pod's or a machine's role."
            )
        try:
            self._store = _connect(name, settings)
        except Exception:  # its text may quote a variable's value
            raise Refused(
                f"s3://{name} cannot be opened with these AWS_* variables. Check their values."
            ) from None

    def stat(self, key: str) -> Stat:
        with self._request(key):
            return Stat.of(self._store.head(key))

    def read(self, key: str) -> tuple[bytes, Stat]:
        with self._request(key):
            found = self._store.get(key)
            stat = Stat.of(found.meta)
            return bytes(found.bytes()), stat

    def read_range(self, key: str, start: int, end: int, etag: str) -> bytes:
        with self._request(key):
            found = self._store.get(key, options={"range": (start, end), "if_match": etag or None})
            return bytes(found.bytes())

    def stated_checksum(self, key: str) -> tuple[int, str | None]:
        """An object's size, and the SHA-256 that `write` stored with it."""
        with self._request(key):
            found = self._store.get(key, options={"head": True})
            stated = {name.lower(): value for name, value in found.attributes.items()}
            return found.meta["size"], stated.get("sha256")

    def entries(self, key: str) -> dict[str, Stat | None]:
        """The names in a folder. Those of folders have no Stat."""
        with self._request(key):
            found = self._store.list_with_delimiter(key or None)
        entries: dict[str, Stat | None] = dict.fromkeys(found["common_prefixes"])
        for meta in found["objects"]:
            entries.setdefault(meta["path"], Stat.of(meta))
        entries.pop(key, None)  # the marker that consoles make for a folder
        return {path.rpartition("/")[2]: stat for path, stat in entries.items()}

    def walk(self, key: str) -> Iterator[tuple[str, Stat]]:
        """The objects below a folder, at any depth."""
        with self._request(key):
            for page in self._store.list(key or None):
                yield from ((meta["path"], Stat.of(meta)) for meta in page)

    def write(self, key: str, data: bytes | IO[bytes], size: int, sha256: str) -> None:
        """The object appears whole or not at all."""
        with self._request(key, writes=True):
            self._store.put(
                key,
                data,
                attributes={"sha256": sha256},
                chunk_size=_part_size(size),
                max_concurrency=_PARTS_AT_ONCE,
            )

    def write_if(self, key: str, data: bytes, etag: str | None) -> str | None:
        """Replace that version or, with None, create. Returns the new one, or None if too late."""
        mode: Any = "create" if etag is None else {"e_tag": etag}
        with contextlib.suppress(Changed, FileNotFoundError), self._request(key, writes=True):
            return self._store.put(key, data, mode=mode)["e_tag"] or ""
        return None

    def move(self, key: str, target: str) -> None:
        size = self.stat(key).st_size
        with self._request(key, writes=True):
            if size <= _LARGEST_COPY:
                self._store.copy(key, target)
            else:
                pieces = map(bytes, self._store.get(key).stream())
                self._store.put(
                    target, pieces, chunk_size=_part_size(size), max_concurrency=_PARTS_AT_ONCE
                )
        self.delete([key])

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            with self._request(keys[0], writes=True):
                self._store.delete(keys)

    @contextlib.contextmanager
    def _request(self, key: str, *, writes: bool = False) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # A server's answer may quote the key id or the token, so none of its text goes on.
            raise self._explain(error, f"s3://{self.name}/{key}", writes) from None
        self._has_written |= writes

    def _explain(self, error: Exception, url: str, writes: bool) -> Exception:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        text = str(error)
        status = found[1] if (found := re.search(r"status code: (\d{3})", text)) else None
        code = found[1] if (found := re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)) else None
        answer = " ".join(filter(None, [status, code]))
        if code == "NoSuchBucket":
            return Refused(
                f"The bucket s3://{self.name} does not exist. Check its name, or make it."
            )
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
        if isinstance(error, AlreadyExistsError | PreconditionError):
            return Changed(f"{url} changed while it was read. Try again once it is written")
        if "redirect" in text.lower() or code == "AuthorizationHeaderMalformed":
            return Refused(f"{url} is in another region. Set AWS_REGION to the bucket's.")
        if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken"):
            denied = f"{url} may not be {'written' if writes else 'read'} ({answer})"
            remedy = "Check the credentials in the AWS_* variables, and the bucket's policy"
            if self._has_written and (writes or status == "400"):
                return StorageError(f"{denied}. {remedy}")
            return Refused(f"{denied}. {remedy}.")
        if not status and (isinstance(error, ValueError) or "Invalid path" in text):
            return Refused(
                f"{url} has a key that cannot be used, such as one with `//` or a control "
                "character. Rename that object."
            )
        if status:
            return StorageError(f"The server of {url} answers {answer}")
        return StorageError(f"{url} cannot be reached. Check the server, and AWS_ENDPOINT_URL")


def _part_size(size: int) -> int:
    return max(_PART_BYTES, -(-size // _MOST_PARTS))


def _connect(name: str, settings: Mapping[str, str]) -> "S3Store":
    """The library reads the AWS_* variables itself."""
    from obstore.store import S3Store

    endpoint = next(filter(None, map(settings.get, _ENDPOINTS)), "")
    return S3Store(
        name,
        client_options={
            "allow_http": endpoint.startswith("http://"),
            "timeout": "6h",  # of a whole transfer: a stalled one ends by the next limit
            "read_timeout": "60s",
        },
        retry_config={
            "max_retries": max(int(settings.get("AWS_MAX_ATTEMPTS") or _ATTEMPTS) - 1, 0),
            "retry_timeout": timedelta(seconds=120),
            "backoff": {
                "init_backoff": timedelta(seconds=0.2),
                "max_backoff": timedelta(seconds=10),
                "base": 3,
            },
        },
    )


def bucket(name: str) -> Bucket:
    """One client, with its open connections, for as long as the variables stay the same."""
    return _bucket(name, tuple((v, os.environ[v]) for v in os.environ if v.startswith("AWS_")))


@functools.lru_cache(maxsize=16)
def _bucket(name: str, settings: tuple[tuple[str, str], ...]) -> Bucket:
    return Bucket(name, dict(settings))
