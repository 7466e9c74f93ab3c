import json
import os
import shutil

import pytest
from msgspec.structs import replace
from PIL import Image

from formats.dataset import Dataset
from formats.errors import Refused
from formats.files import write_json
from formats.recipe import Tiling
from formats.verify import verify
from tests.support import checksums, rows, slide
from toolkit.slides.options import Reading
from toolkit.slides.synthetic import draw_slide
from toolkit.workflows.tile import tile


def test_only_what_changed_is_redone(tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    for seed, name in enumerate("ab"):
        slide(folder / f"{name}.tif", seed=seed)
    Image.fromarray(draw_slide(900, 0)).save(folder / "c.png")
    assert len(tile([folder], out).failures) == 1
    assert tile([folder], out, reading=Reading(slide_mpp=0.5)).skipped == 2
    assert tile([folder], out, reading=Reading(slide_mpp=0.25)).skipped == 2
    assert rows(out)["c"]["extent"] == 448

    folder = folder.rename(tmp_path / "mounted-elsewhere")
    before, reading = checksums(out), Reading(slide_mpp=0.25, mpp_table=tmp_path / "scales.csv")
    reading.mpp_table.write_text("slide_id,mpp\nb,0.25\n")
    slide(folder / "d.tif")
    assert tile([folder], out, reading=reading, workers=1).skipped == 2
    assert [name for name in "abc" if checksums(out)[name] != before[name]] == ["b"]
    slide(folder / "a.tif", seed=9)
    assert tile([folder], out, reading=reading).skipped == 3

    before = checksums(out)
    with pytest.raises(Refused, match=r"tiling.size: 224 in .*; 256 in this call"):
        tile([folder], out, tiling=Tiling(size=256))
    assert checksums(out) == before


def test_finished_tiles_outlast_an_offline_archive_and_a_damaged_rescan(tmp_path):
    real, out = slide(tmp_path / "archive" / "a.tif"), tmp_path / "out"
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.tif").symlink_to(real)
    tile(tmp_path / "in", out)
    before = checksums(out)

    offline = real.rename(tmp_path / "offline")
    (failure,) = tile(tmp_path / "in", out).failures
    assert "cannot be reached" in failure.message
    assert (checksums(out), rows(out)["a"]["status"], verify(out)) == (before, "ok", [])

    real.write_bytes(b"a rescan that was cut off")
    assert len(tile(tmp_path / "in", out).failures) == 1
    assert Dataset(out).require("tiles").records["a"].status == "failed"
    assert (Dataset(out).stored["a"].files, rows(out)["a"]["outdated"]) == (before["a"], 1)
    assert ["earlier result is kept but not used" in line for line in verify(out)] == [True]

    offline.replace(real)
    assert tile(tmp_path / "in", out).skipped == 1
    assert (checksums(out), verify(out)) == (before, [])


def test_an_option_that_is_left_out_undoes_nothing(tmp_path):
    folder, out, table = tmp_path / "in", tmp_path / "out", tmp_path / "scales.csv"
    for name in "ab":
        slide(folder / f"{name}.tif")
    Image.fromarray(draw_slide(900, 0)).save(folder / "c.png")
    table.write_text("slide_id,mpp\na,0.25\n")
    square = {"type": "Polygon", "coordinates": [[[0, 0], [448, 0], [448, 448], [0, 448], [0, 0]]]}
    (tmp_path / "b.geojson").write_text(json.dumps(square))
    tile(folder, out, slide_mpp=0.5, mpp_table=table, regions=tmp_path / "b.geojson")
    before = checksums(out)
    assert (tile(folder, out).skipped, checksums(out)) == (3, before)

    for name in "ab":
        os.utime(folder / f"{name}.tif", (0, 0))
    messages = [failure.message for failure in tile(folder, out).failures]
    assert "--mpp-table" in messages[0] and "--regions" in messages[1]
    assert {name: record.files for name, record in Dataset(out).stored.items()} == before


@pytest.mark.parametrize("cell", ["#REF!", "about 0.5"])
def test_a_bad_cell_in_the_scale_table_fails_its_slide(tmp_path, cell):
    for name in "ab":
        slide(tmp_path / "in" / f"{name}.tif", side=448)
    (table := tmp_path / "scales.csv").write_text(f"slide_id,mpp\na,{cell}\nb,\n")
    (failure,) = tile(tmp_path / "in", tmp_path / "out", mpp_table=table).failures
    assert (failure.slide_id, cell in failure.message) == ("a", True)


def test_a_slide_that_an_older_detector_left_empty_is_tried_again(tmp_path):
    tile(path := slide(tmp_path / "a.tif"), out := tmp_path / "out")
    (record,), (file,) = Dataset(out).records.values(), Dataset(out).record_paths()
    older = replace(record, source=record.source.split()[0])
    write_json(file, older)
    assert tile(path, out).skipped == 1
    write_json(file, replace(older, status="empty", n_tiles=0, files=()))
    assert tile(path, out).records[0].n_tiles == record.n_tiles


def test_an_input_or_a_run_is_refused_as_the_output(tmp_path, run):
    folder = slide(tmp_path / "in" / "a.tif").parent
    with pytest.raises(Refused, match="both an input and --out"):
        tile(folder, folder)
    assert [tile(folder, folder / "out").skipped for _ in range(2)] == [0, 1]
    with pytest.raises(Refused, match=r"already has `run.json`"):
        tile(folder, shutil.copytree(run, tmp_path / "run"))


@pytest.mark.parametrize("as_files", [False, True])
def test_an_unfinished_step_goes_on_without_slides_that_have_gone(tmp_path, caplog, as_files):
    folder, out = tmp_path / "in", tmp_path / "out"
    for name in "ab":
        slide(folder / f"{name}.tif", side=448)

    def inputs():
        return sorted(folder.iterdir()) if as_files else folder

    tile(inputs(), out, shard="0/2")
    assert "missing from shard 1/2" in verify(out)[0]
    tile(folder / "a.tif", out)
    assert "missing from shard 1/2" in verify(out)[0]
    (folder / "b.tif").unlink()
    tile(inputs(), out)
    assert (verify(out), "no longer in the input, such as b" in caplog.text) == ([], True)
