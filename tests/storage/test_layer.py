"""Paths, ranges, locks and errors, against a real S3 server."""

import os
import pickle
import random
import threading
import traceback
from pathlib import Path

import obstore.store
import pytest

from formats.errors import Refused, StorageError
from formats.files import atomic, sha256, stored_checksum
from formats.locks import sole_owner
from formats.paths import as_path, follow_link, link_to, map_at, remove_tree
from formats.storage import leases, ranges
from tests.object_store import KEY_ID, SECRET


def answer(status, body=""):
    return f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def test_a_url_is_a_path_that_never_passes_for_a_local_one():
    path = as_path("s3://b/some folder/a.b.svs")
    assert (
        path == as_path(Path("s3://b/some folder/x/../a.b.svs")) == pickle.loads(pickle.dumps(path))
    )
    assert (path.name, path.stem, str(path.parent / "c")) == (
        "a.b.svs",
        "a.b",
        "s3://b/some folder/c",
    )
    assert path != Path("/b/some folder/a.b.svs") != path
    assert path.relative_to(as_path("s3://b")) == Path("some folder/a.b.svs")
    for use in (Path, os.stat, lambda p: p.touch(), lambda p: p.open("wb")):
        with pytest.raises(Refused, match="is in a bucket"):
            use(path)


@pytest.mark.parametrize("url", ["s3://id:hunter2@b/key", "gs://b/key", "https://id:hunter2@b/k"])
def test_other_urls_are_refused_without_being_quoted(url):
    with pytest.raises(Refused, match="s3://BUCKET/KEY") as refusal:
        as_path(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("target", ["s3://b/x/in put", "s3://other/in put", "s3://b"])
@pytest.mark.parametrize("folder", ["s3://b/x/out", "/out"])
def test_a_link_leads_back(target, folder):
    target, folder = as_path(target), as_path(folder)
    assert follow_link(folder, link_to(target, folder)) == target


@pytest.mark.parametrize("given", [{}, {"AWS_ACCESS_KEY_ID": "a"}, {"AWS_SKIP_SIGNATURE": "false"}])
def test_without_credentials_no_client_is_made(monkeypatch, given):
    monkeypatch.setattr(obstore.store, "S3Store", lambda *_, **__: pytest.fail("It has a client."))
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Refused, match="needs credentials"):
        as_path("s3://b/key").exists()


def test_odd_names_are_listed_read_moved_and_deleted(bucket):
    names = ["a b%41#é[1]+.svs", ".hidden", "sub/c.svs"]
    for name in names:
        (bucket / name).write_text(name)
    assert [path.read_text() for path in bucket.glob("*.svs")] == names[:1]
    assert list(bucket.glob("*/c.svs")) == [bucket / "sub/c.svs"]
    assert ((bucket / "sub").is_dir(), (bucket / "su").exists()) == (True, False)
    (bucket / names[0]).replace(bucket / "sub" / names[0])
    assert [path.read_text() for path in (bucket / "sub").iterdir()] == [names[0], names[2]]
    remove_tree(bucket / "sub")
    assert list(bucket.rglob("*")) == [bucket / ".hidden"]


def test_a_listing_goes_past_its_first_page(bucket):
    paths = [bucket / f"{number:04}" for number in range(1010)]
    map_at(bucket, lambda path: path.write_bytes(b""), paths)
    assert list(bucket.iterdir()) == sorted(bucket.rglob("*")) == paths
    remove_tree(bucket)
    assert not bucket.exists()


def test_a_large_file_goes_up_in_parts_and_comes_back_by_ranges(bucket, proxy, monkeypatch):
    rng, path = random.Random(0), bucket / "large"
    data = rng.randbytes(17 << 20)
    with atomic(path) as temporary:
        temporary.write_bytes(data)
        expected = len(data), sha256(temporary)
    assert any("partNumber=3" in head for head in proxy.requests)
    assert (stored_checksum(path), proxy.fetched < 20_000) == (expected, True)
    proxy.requests.clear()
    assert (sha256(path), len(proxy.requests) < 15) == (expected[1], True)
    assert next(bucket.iterdir()).stat().etag == path.stat().etag

    monkeypatch.setattr(ranges, "CACHE_BYTES", 200_000)
    with path.open("rb") as file:
        for _ in range(60):
            start, length = rng.randrange(len(data)), rng.choice([0, 1, 9000, 300_000])
            file.seek(start := rng.choice([start, len(data) - 5, len(data) + 5]))
            assert file.read(length) == data[start : start + length]
        path.write_bytes(b"another version" * 10_000)
        with pytest.raises(OSError, match="changed while it was read"):
            file.seek(0), file.read(9)


def test_a_failed_write_leaves_nothing(bucket):
    with pytest.raises(KeyError), atomic(bucket / "a") as temporary:
        temporary.write_text("half")
        raise KeyError
    assert not bucket.exists()


def test_a_busy_server_is_asked_again(bucket, proxy):
    verdicts = iter([answer(503, "<Code>SlowDown</Code>"), True, False, True])
    proxy.gate = lambda head: next(verdicts)
    (bucket / "a").write_text("text")
    assert ((bucket / "a").read_text(), len(proxy.requests)) == ("text", 4)


@pytest.mark.parametrize(("status", "error"), [(403, Refused), (500, StorageError)])
def test_credentials_stay_out_of_errors(bucket, proxy, monkeypatch, status, error):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    proxy.gate = lambda head: answer(status, f"<Code>Wrong</Code><Sent>{head} {SECRET}</Sent>")
    with pytest.raises(error, match=f"{status} Wrong") as caught:
        (bucket / "a").read_bytes()
    told = "".join(traceback.format_exception(caught.value))
    assert KEY_ID in proxy.requests[0] and KEY_ID not in told and SECRET not in told


def test_a_wrong_secret_and_a_missing_bucket_are_refused(bucket, monkeypatch):
    with pytest.raises(Refused, match="s3://nonesuch does not exist"):
        as_path("s3://nonesuch/a").exists()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(Refused, match="Check the credentials"):
        bucket.exists()


def test_a_lock_has_one_holder_at_a_time(bucket):
    def add_one(_):
        with sole_owner(bucket, lambda: None):
            (bucket / "n").write_text(str(int((bucket / "n").read_text()) + 1))

    (bucket / "n").write_text("0")
    map_at(bucket, add_one, range(5))
    assert [path.read_text() for path in bucket.iterdir()] == ["5"]


def test_a_live_owner_is_respected_and_a_silent_one_is_not(bucket, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.05)
    with sole_owner(bucket), pytest.raises(Refused, match="Another call"), sole_owner(bucket):
        pass
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0.3)
    (bucket / ".lock").write_text("another-machine 1 token 1")
    with sole_owner(bucket):
        (bucket / ".lock").write_text("another-machine 1 token 2")  # as if we had been paused
        threading.Event().wait(0.06)
        with pytest.raises(StorageError, match="has taken the lock"):
            leases.confirm_leases()
    assert (bucket / ".lock").read_text().endswith("token 2")
