"""Whatever a reader is given, it opens the whole of it or refuses it.

Checksums are made to fit again, so that damage reaches the code behind them.
"""

import contextlib
import hashlib
import io
import json
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs
from safetensors.numpy import load_file

from formats import envelope, model
from formats.dataset import Dataset
from formats.envelope import Outgoing, Seal
from formats.errors import Refused, SlideError
from formats.pack import Pack
from formats.records import File
from formats.run import read_metrics, read_model
from toolkit.workflows.inspection import inspect, verify
from toolkit.workflows.loading import load_bags
from toolkit.workflows.predict import load_model

GOLDEN = Path(__file__).parent / "golden"
PACK, RUN = GOLDEN / "v1.1/bags.pack", GOLDEN / "v1.1/run"
seeded = settings(
    derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**52,
    2**70,
    1e300,
    "",
    "a",
    "a/b",
    [],
    [0],
    [2**40] * 2,
    {},
]
DELETE = object()


def places(document):
    members = document.items() if isinstance(document, dict) else enumerate(document[:2])
    for name, value in members:
        yield document, name
        if isinstance(value, dict | list):
            yield from places(value)


def with_odd_member(data, text):
    every = list(places(document := json.loads(text)))
    holder, name = every[data.draw(st.integers(0, len(every) - 1))]
    if (value := data.draw(st.sampled_from([*ODD, DELETE]))) is DELETE:
        del holder[name]
    else:
        holder[name] = value
    return json.dumps(document, separators=(",", ":")).encode()


def with_odd_bytes(data, content):
    start = data.draw(st.integers(0, min(len(content), 1200)) | st.integers(0, len(content)))
    end = start + data.draw(st.sampled_from([0, 1, 8, len(content)]))
    return content[:start] + data.draw(st.binary(max_size=8)) + content[end:]


def with_odd_header(data, content):
    end = 8 + int.from_bytes(content[:8], "little")
    header = with_odd_member(data, content[8:end])
    return len(header).to_bytes(8, "little") + header + content[end:]


def with_odd_tensor(data, tensors, document):
    name = data.draw(st.sampled_from([*sorted(tensors), *[document] * len(tensors)]))
    array = tensors.pop(name)
    if name == document:
        return tensors | {name: np.frombuffer(with_odd_member(data, array.tobytes()), np.uint8)}
    changed = [array[1:], array[:0], array[None], array[..., :1], array.astype("f8"), array * 0]
    at = data.draw(st.integers(0, len(changed)))
    return tensors | ({name: changed[at]} if at < len(changed) else {})


@contextlib.contextmanager
def whole_or_refused(*refusals):
    """Nor may a small file make its reader take much memory."""
    tracemalloc.start()
    try:
        with contextlib.suppress(Refused, *refusals):
            yield
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def write(path, kind, tensors, **options):
    envelope.write(path, kind, {n: Outgoing.of(a) for n, a in tensors.items()}, Seal(), **options)


def check_pack(path):
    with whole_or_refused():
        is_whole = not verify(path)
        try:
            opened = Pack(path).require_whole()
        except Refused:
            assert not is_whole
            raise
        assert is_whole
        assert inspect(path)["tiles"] == sum(bag.counts.sum() for bag in opened.bags.values())
        assert np.isfinite(load_bags(path).prototypes).all()


@pytest.mark.parametrize("change", [with_odd_bytes, with_odd_header])
@seeded
@given(st.data())
def test_a_packs_bytes(tmp_path, change, data):
    body = change(data, PACK.read_bytes()[:-32])
    (tmp_path / "a").write_bytes(body + hashlib.sha256(body).digest())
    check_pack(tmp_path / "a")


@seeded
@given(st.data())
def test_a_packs_contents(tmp_path, data):
    tensors = load_file(PACK)
    del tensors["sha256"]
    write(tmp_path / "a", "pack", with_odd_tensor(data, tensors, "index"))
    check_pack(tmp_path / "a")


@pytest.mark.parametrize("change", [with_odd_bytes, with_odd_header])
@seeded
@given(st.data())
def test_a_models_bytes(tmp_path, change, data):
    (tmp_path / "a").write_bytes(change(data, (RUN / "model.safetensors").read_bytes()))
    expected = read_model(RUN).hash
    with whole_or_refused():
        assert read_model(tmp_path / "a").hash == expected


@seeded
@given(st.data())
def test_a_models_contents(tmp_path, data):
    tensors = load_file(RUN / "model.safetensors")
    del tensors["checksum"], tensors["patients"]
    tensors = with_odd_tensor(data, tensors, "card")
    tensors["checksum"] = np.frombuffer(model._checksum(tensors), np.uint8)
    write(path := tmp_path / "a", "model", tensors, checksum=False)
    with whole_or_refused():
        inspect(path)
        verify(path, against=PACK)
    with contextlib.suppress(Refused):
        assert len(load_model(path).predict(PACK)) == 12


@pytest.mark.parametrize("source", [RUN, GOLDEN / "v1-run/run"], ids=["1.1", "1.0"])
@seeded
@given(st.data())
def test_a_runs_documents(tmp_path, source, data):
    run = shutil.copytree(source, tmp_path / "run", dirs_exist_ok=True)
    path = run / data.draw(st.sampled_from(["run.json", "metrics.json"]))
    change = data.draw(st.sampled_from([with_odd_bytes, with_odd_member]))
    path.write_bytes(change(data, path.read_bytes()))
    for read in (verify, read_metrics, inspect):
        with whole_or_refused():
            read(run)


def with_odd_tile(data, content):
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        members = [(member, tar.extractfile(member).read()) for member in tar]
    members[1] = members[1][0], with_odd_member(data, members[1][1])
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for member, body in members:
            member.size = len(body)
            tar.addfile(member, io.BytesIO(body))
    return out.getvalue()


@pytest.mark.parametrize("change", [with_odd_bytes, with_odd_tile])
@seeded
@given(st.data())
def test_a_shard(tmp_path, change, data):
    dataset = Dataset(shutil.copytree(GOLDEN / "v1/tiles", tmp_path / "tiles", dirs_exist_ok=True))
    (record,), (path,) = dataset.records.values(), dataset.path.glob("slides/*/*.tar")
    path.write_bytes(content := change(data, path.read_bytes()))
    file = File(name=path.name, size=len(content), sha256=hashlib.sha256(content).hexdigest())
    with whole_or_refused(SlideError):
        (tiles,) = dataset.tiles(structs.replace(record, files=(file,)))
        assert len(tiles.images) == len(tiles.coords) == 7
