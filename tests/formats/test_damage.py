import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from formats import tensors
from formats.errors import Refused
from formats.pack import Pack, bag_checksum
from formats.pack_writer import write_pack
from formats.recipe import Clustering, Imported, Recipe, join
from formats.shards import read_shard, write_shard
from formats.verify import verify
from tests.support import flip_byte, random_features
from toolkit.prototypes.kmeans import make_bag

GOLDEN = Path(__file__).parent / "golden" / "v1"
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def test_any_flipped_byte_or_cut_in_a_pack_is_refused(tmp_path):
    whole, path = (GOLDEN / "bags.pack").read_bytes(), tmp_path / "a.pack"
    for at in [*range(500), *range(500, len(whole), 7)]:
        path.write_bytes(whole)
        flip_byte(path, at)
        with pytest.raises(Refused):
            Pack(path).require_whole()
        path.write_bytes(whole[:at])
        assert verify(path)


def test_an_oversized_header_is_refused_unread(tmp_path):
    (tmp_path / "a.pack").write_bytes((1 << 40).to_bytes(8, "little") + b'{"protobag-pack/1.0"}')
    with pytest.raises(Refused, match="header claims more"):
        Pack(tmp_path / "a.pack")


@pytest.mark.parametrize("field", ["prototypes", "counts"])
def test_bad_values_are_refused_although_the_checksums_fit(tmp_path, field):
    opened = Pack(GOLDEN / "bags.pack")
    (entry,), (bag,) = opened.index.slides, opened.bags.values()
    bag = replace(bag, **{field: bag.prototypes * np.nan if field == "prototypes" else -bag.counts})
    index = structs.replace(opened.index, slides=[structs.replace(entry, sha256=bag_checksum(bag))])
    write_pack(tmp_path / "a.pack", index, [bag])
    with pytest.raises(Refused, match=f"{entry.slide_id}: the bag.*{field}"):
        Pack(tmp_path / "a.pack").require_whole()


def test_a_bag_that_misses_its_checksum_is_not_packed(tmp_path):
    opened = Pack(GOLDEN / "bags.pack")
    (bag,) = opened.bags.values()
    with pytest.raises(Refused, match="changed while"):
        write_pack(tmp_path / "a.pack", opened.index, [replace(bag, prototypes=bag.prototypes + 1)])
    assert not (tmp_path / "a.pack").exists()


@pytest.mark.parametrize("kind", ["tiles", "features", "bags"])
def test_verify_names_the_slide_whichever_file_is_damaged(tmp_path, kind):
    folder = shutil.copytree(GOLDEN / kind, tmp_path / kind)
    for path in folder.glob("slides/*/*"):
        flip_byte(path, -1)
        (line,) = verify(folder)
        assert line.startswith("00.1: ")
        flip_byte(path, -1)
    (folder / "manifest.parquet").write_bytes(b"PAR1")
    assert "manifest.parquet" in verify(folder)[0]


def test_a_record_cannot_point_outside_its_folder(tmp_path):
    (record,) = shutil.copytree(GOLDEN / "bags", tmp_path / "bags").glob("records/*")
    document = json.loads(record.read_bytes())
    document["files"][0]["name"] = "../../dataset.json"
    record.write_text(json.dumps(document))
    assert "files[0].name" in verify(tmp_path / "bags")[0]


def test_an_import_does_not_match_our_own_encoder():
    ours = Pack(GOLDEN / "bags.pack").recipe
    imported = Imported(encoder="resnet18", dim=512, mpp=0.5, size=32, origin="x")
    theirs = Recipe(imported=imported, clustering=ours.clustering)
    with pytest.raises(Refused, match="imported as resnet18"):
        join({"ours": ours, "theirs": theirs}, assume_compatible=True)
    faster = structs.replace(ours, embedding=structs.replace(ours.embedding, precision="bf16"))
    assert join({"ours": ours, "faster": faster}) == ours


@seeded
@given(st.text(min_size=1, max_size=300), st.lists(st.binary(max_size=1100), max_size=5))
def test_shards_round_trip_and_are_plain_tar(tmp_path_factory, slide_id, images):
    path = tmp_path_factory.mktemp("shard") / "a.tar"
    samples = [(999_999 - i, i, image) for i, image in enumerate(images)]
    write_shard(path, samples, slide_id=slide_id, extent=448, codec="jpeg")
    assert read_shard(path).images == images
    assert read_shard(path).coords.tolist() == [[x, y] for x, y, _ in samples]
    with tarfile.open(path) as tar:
        assert [tar.extractfile(member).read() for member in tar.getmembers()[::2]] == images
        assert all(name.count(".") == 1 for name in tar.getnames())


@seeded
@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.integers(1, 9))
def test_streamed_features_round_trip(tmp_path_factory, sizes, dim):
    path = tmp_path_factory.mktemp("features") / "a.safetensors"
    pieces = [(random_features(n, n, dim), np.full((n, 2), n)) for n in sizes]
    assert tensors.stream_features(path, pieces, dim) == sum(sizes)
    found = tensors.read(path, "features")
    for name, parts in zip(("features", "coords"), zip(*pieces, strict=True), strict=True):
        assert np.array_equal(found[name], np.concatenate(parts))


@seeded
@given(st.integers(0, 999), st.integers(5, 60), st.integers(1, 12))
def test_merging_small_prototypes_keeps_the_mean_and_the_variance(seed, n, k):
    features = random_features(seed, n)
    bag = make_bag(features, Clustering(k=k, normalize=False))[0].merge_small_prototypes(5)
    bag.check(dim=16, k=k, n_tiles=n)
    assert bag.counts.min() >= 5
    assert np.allclose(bag.mean(), features.mean(0), atol=1e-4)
    around_mean = bag.spread**2 + ((bag.prototypes - bag.mean()) ** 2).sum(1)
    assert bag.counts @ around_mean / n == pytest.approx(features.var(0).sum(), rel=1e-4)
