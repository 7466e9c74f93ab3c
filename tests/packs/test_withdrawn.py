"""A patient who has withdrawn does not come back by any route."""

import shutil

import polars as pl
import pytest

from formats.errors import Refused
from formats.pack import Pack
from formats.verify import verify
from tests.support import bag_dataset, random_features, rows, slide
from toolkit.tables.slide_lists import read_slide_list
from toolkit.workflows.removal import remove
from toolkit.workflows.sharing import merge, pack
from toolkit.workflows.tile import tile

PATIENTS = {"s0": "P-1", "s1": "P-1", "s2": "P-2", "s3": "P-2", "s4": "P-3", "s5": "P-3"}


def table(patients):
    cells = [(name, patient, "ab"[int(name[1]) % 2]) for name, patient in patients.items()]
    return pl.DataFrame(cells, ["slide_id", "case_id", "label"], orient="row")


@pytest.fixture
def bags(tmp_path):
    return bag_dataset(tmp_path, {name: random_features(at) for at, name in enumerate(PATIENTS)})


@pytest.fixture
def send(bags, tmp_path):
    def send(patients=PATIENTS, source=bags, name="north.pack", **options):
        options = {"site": "north", "keep_ids": True} | options
        pack(source, tmp_path / name, labels=table(patients), **options)
        return tmp_path / name

    return send


def sent(path):
    return sorted(Pack(path).records)


def held(out):
    assert verify(out) == []
    assert len(list(out.glob("slides/*"))) == len(rows(out))
    return [name.partition("/")[2] for name in rows(out)]


@pytest.mark.parametrize("again", [("P-1", "P-2"), ("P-2",)])
def test_a_new_pack_replaces_one_that_has_only_removed_slides(send, bags, tmp_path, again):
    def part(*patients, name):
        return send({s: p for s, p in PATIENTS.items() if p in patients}, name=name)

    merge([part(p, name=p) for p in ("P-1", "P-2", "P-3")], out := tmp_path / "all")
    remove(bags, patient="P-3", labels=table(PATIENTS))
    part("P-1", name="lost")
    merge(part(*again, name="new"), out)
    assert held(out) == ["s0", "s1", "s2", "s3"]


def test_a_later_slide_of_a_removed_patient_is_not_sent(send, bags, tmp_path, caplog):
    remove([tmp_path / "features", bags], patient="P-3", labels=table(PATIENTS))
    for name in ("s4", "s5"):
        (tmp_path / "h5_files" / f"{name}.h5").unlink()
    bag_dataset(tmp_path, {"s6": random_features(6)})
    assert "s6" in rows(bags)
    assert sent(send(PATIENTS | {"s6": "p003"})) == ["s0", "s1", "s2", "s3"]
    assert "are not sent: s6" in caplog.text
    with pytest.raises(Refused, match="No slide is left"):
        send({"s6": "P-3"})


@pytest.mark.parametrize("packed_since", [False, True])
def test_a_stale_copy_of_the_bags_sends_no_removed_slide(send, bags, tmp_path, packed_since):
    send()
    stale = shutil.copytree(bags, tmp_path / "stale")
    remove(bags, slide="s5")
    if packed_since:
        send()
        shutil.rmtree(bags)
    assert sent(send(source=stale)) == ["s0", "s1", "s2", "s3", "s4"]
    assert len(sent(send(source=stale, site="south", name="south.pack"))) == 6
    for note in list(tmp_path.rglob("removed/*.json")):
        note.unlink()
    assert len(sent(send(source=stale))) == 6


def test_a_slide_that_turns_out_to_be_a_removed_patients_is_deleted(send, tmp_path, caplog):
    merge(send(), out := tmp_path / "all")
    remove(out, patient="P-1")
    merge(send(PATIENTS | {"s2": "P-1"}), out)
    assert held(out) == ["s3", "s4", "s5"]
    assert f"are deleted from {out}: north/s2" in caplog.text


@pytest.mark.parametrize(("keep_ids", "site"), [(False, "north"), (True, "North")])
def test_the_centres_removal_holds_under_other_ids(send, tmp_path, keep_ids, site):
    first = {name: patient for name, patient in PATIENTS.items() if name != "s1"}
    merge(send(first, keep_ids=keep_ids), out := tmp_path / "all")
    lookup = pl.read_csv(tmp_path / "north.pack.lookup.csv").rows_by_key("slide_id", named=True)
    remove(out, patient=lookup["s0"][0]["packed_case_id"], slide=lookup["s2"][0]["packed_slide_id"])
    merge(send(site=site), out)
    assert held(out) == ["s3", "s4", "s5"]


def test_a_removed_file_stays_out_under_another_id_and_its_copy_may_stay(tmp_path):
    for seed, name in enumerate("ab"):
        slide(tmp_path / f"{name}.tif", side=448, seed=seed)
    shutil.copy(tmp_path / "b.tif", tmp_path / "c.tif")
    paths, out = tmp_path / "paths.csv", tmp_path / "tiles"
    paths.write_text("path,slide_id\na.tif,00123\nb.tif,b\nc.tif,copy\n")
    tile(paths, out, workers=1)
    remove(out, slide=["00123", "copy"])
    paths.write_text("path,slide_id\na.tif,123\nb.tif,b\n")
    assert tile(paths, out, workers=1).ok
    assert (list(rows(out)), verify(out)) == (["b"], [])


@pytest.mark.parametrize("header", ["MPP (um)", "µm/px", "Pixel size", "slide", "SlideID", "ID"])
def test_a_table_of_paths_with_a_near_miss_header_is_refused(tmp_path, header):
    (paths := tmp_path / "paths.csv").write_text(f"Path,{header}\na.tif,1\n")
    with pytest.raises(Refused, match="would not be read") as refusal:
        read_slide_list(paths)
    assert repr(header) in str(refusal.value)
    paths.write_text(f"Path,{header},Slide ID,MPP,case_id\na.tif,1,x,0.5,p\n")
    assert [(s.slide_id, s.mpp) for s in read_slide_list(paths)] == [("x", 0.5)]
