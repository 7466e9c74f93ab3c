"""A merged dataset follows its inputs, and a site's newer pack replaces its older one."""

import shutil

import polars as pl
import pytest
from msgspec import structs

from formats.errors import Refused
from formats.pack import Pack
from formats.pack_writer import write_pack
from formats.verify import verify
from tests.support import bag_dataset, random_features, rows
from toolkit.cohort.opening import open_collection
from toolkit.packs import merging
from toolkit.workflows.sharing import identify, merge, pack
from toolkit.workflows.train import train


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    return {
        site: bag_dataset(
            tmp_path_factory.mktemp(site), {f"s{n}": random_features(seed + n) for n in range(6)}
        )
        for site, seed in (("north", 0), ("south", 20))
    }


@pytest.fixture
def send(bags, tmp_path):
    def send(name, numbers, site="north", classes="ab", **options):
        table = [(f"s{n}", f"p{n}", classes[n % 2]) for n in numbers]
        labels = pl.DataFrame(table, ["slide_id", "case_id", "label"], orient="row")
        options = {"site": site, "key": tmp_path / f"{site}.key", "keep_ids": True} | options
        pack(bags[site], tmp_path / name, labels=labels, **options)
        return tmp_path / name

    return send


@pytest.fixture
def out(tmp_path):
    return tmp_path / "all"


def held(out, site="north"):
    assert verify(out) == []
    assert len(list(out.glob("slides/*"))) == len(rows(out))
    return [int(name[-1]) for name in rows(out) if name.startswith(f"{site}/")]


def as_release_1(path):
    opened = Pack(path)
    index = structs.replace(opened.index, id=None, replaces=())
    write_pack(path, index, list(opened.bags.values()))
    return path


def test_a_changed_pack_stops_every_step_until_it_is_merged_again(send, out, tmp_path):
    merge(packs := [send("n", range(6)), send("s", range(6), "south")], out)
    send("n", range(5))
    assert f"toolkit merge {packs[0]} --out {out}" in verify(out)[0]
    for step in (train, pack, merge):
        with pytest.raises(Refused, match="has changed since it was merged"):
            step(out, tmp_path / "next")
    assert verify(shutil.copytree(out, tmp_path / "copy")) == []
    assert merge(packs, out).skipped == 11
    assert held(out) == [0, 1, 2, 3, 4]
    packs[0].unlink()
    assert verify(out) == []


def test_changed_and_lost_bags_are_followed_through_two_merges(tmp_path, out):
    slides = {f"s{n}": random_features(n) for n in range(4)}
    merge(bags := bag_dataset(tmp_path / "site", slides), out)
    merge(out, second := tmp_path / "second")
    bag_dataset(tmp_path / "site", {"s1": random_features(9, 70)})
    assert "1 slides, such as s1, have changed" in verify(out)[0]
    assert f"Its input {out} is unfinished" in verify(second)[0]

    shutil.rmtree(tmp_path / "site")
    del slides["s3"]
    bag_dataset(tmp_path / "site", slides)
    assert "such as s3, are no longer in" in verify(out)[0]
    merge(bags, out)
    merge(out, second)
    assert (list(rows(second)), verify(second)) == (["s0", "s1", "s2"], [])


def test_a_newer_pack_replaces_the_older_and_never_the_reverse(send, out):
    first = send("n1", range(5))
    merge([first, send("s", range(6), "south")], out)
    send("n2", range(1, 5))  # never arrives
    third = send("n3", range(2, 6))
    assert merge(third, out).skipped == 9
    assert (held(out), held(out, "south")) == ([2, 3, 4, 5], [0, 1, 2, 3, 4, 5])
    for older in (first, first.with_name("n2")):
        with pytest.raises(Refused, match="is older than"):
            merge(older, out, prune=True)
    merge(send("n4", range(5)), out)  # the first pack's contents, sent anew
    assert held(out) == [0, 1, 2, 3, 4]


def test_packs_of_different_slides_stand_side_by_side(send, out):
    merge(send("a", range(3)), out)
    merge(send("b", range(3, 6)), out)
    assert held(out) == [0, 1, 2, 3, 4, 5]
    merge(again := send("a2", range(2)), out)
    assert held(out) == [0, 1, 3, 4, 5]
    merge(again, out, prune=True)
    assert held(out) == [0, 1]


def test_a_withdrawal_counts_although_its_pack_never_arrived(send, out):
    merge(send("a", [0, 1]), out)
    send("b", [1, 2])
    merge(send("c", [2, 3]), out)
    assert held(out) == [2, 3]


def test_an_older_pack_is_left_out_beside_its_successor(send, out):
    old, new = send("old", range(6)), send("new", range(4))
    merge(old, out)
    for inputs in ([old, new], [new, old], [out, new]):
        assert len(open_collection(inputs).entries) == 4


def test_packs_of_unknown_order_are_refused(send, out, tmp_path):
    merge(old := send("old", range(6)), out)
    shutil.rmtree(tmp_path / "north.key.history")
    new = send("new", range(4))
    for meeting in (lambda: merge(new, out), lambda: open_collection([old, new])):
        with pytest.raises(Refused, match="nothing tells which is the newer"):
            meeting()
    merge(new, out, prune=True)
    assert held(out) == [0, 1, 2, 3]
    with pytest.raises(Refused, match="is older than"):
        merge(old, out)


def test_release_1s_packs_and_merged_datasets(send, out, tmp_path):
    merge(as_release_1(send("a", range(4))), out)
    merge(grown := as_release_1(send("b", range(6))), out)
    before = shutil.copy(grown, tmp_path / "before")
    merge(as_release_1(send("b", range(5))), out)
    assert held(out) == [0, 1, 2, 3, 4]
    with pytest.raises(Refused, match="is older than"):
        merge(before, out)
    merge(send("c", range(4)), out)
    assert held(out) == [0, 1, 2, 3]

    (out / "inputs.json").unlink()
    with pytest.raises(Refused, match="north/s3, and does not say which input"):
        merge(fewer := send("d", range(3)), out)
    merge(fewer, out, prune=True)
    assert held(out) == [0, 1, 2]


def test_a_site_that_joins_is_checked_against_those_before_it(send, out):
    swap = {"a": "b", "b": "a"}
    merge(send("incoming", range(6)), out, label_map=swap)
    with pytest.raises(Refused, match="only in case"):
        merge(send("incoming", range(6), "south", "AB"), out)
    merge(send("incoming", range(6), "south"), out, label_map=swap)
    assert len(held(out)) == len(held(out, "south")) == 6
    assert rows(out)["north/s0"]["label"] == rows(out)["south/s0"]["label"] == "b"


@pytest.mark.parametrize("step", ["_take_out", "_copy"])
def test_a_merge_that_broke_off_is_not_whole_and_resumes(send, out, monkeypatch, step):
    merge([send("old", range(4)), south := send("s", range(6), "south")], out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(merging, step, lambda *_: 1 / 0)
        merge(new := send("new", range(2, 6)), out)
    assert "has not finished" in verify(out)[0]
    with pytest.raises(Refused, match="merge of north into"):
        merge(south, out)
    merge(new, out)
    assert held(out) == [2, 3, 4, 5]


def test_clustered_bags_are_never_pruned(send, bags, out):
    shutil.copytree(bags["south"], out)
    with pytest.raises(Refused, match="that `toolkit cluster` made"):
        merge(send("n", range(6)), out, prune=True)


def test_another_pack_with_the_same_file_name_keeps_the_first_look_up_table(send, tmp_path):
    packs = [send("2024/p", range(3), keep_ids=False), send("2025/p", [3, 4], keep_ids=False)]
    send("2025/p", [3, 4, 5], keep_ids=False)  # this one takes the second's place
    assert len(list(tmp_path.glob("*.lookup.csv"))) == 2
    ids = [name for path in packs for name in Pack(path).records]
    pl.DataFrame({"slide_id": ids}).write_csv(table := tmp_path / "predictions.csv")
    found = identify(table, tmp_path / "own.csv", key=tmp_path / "north.key")
    assert sorted(found["slide_id"]) == [f"s{n}" for n in range(6)]
