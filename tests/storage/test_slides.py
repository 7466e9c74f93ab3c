"""Slides in a bucket give the tiles that they give on disk."""

import tempfile

import numpy as np
import pytest
import tifffile
from PIL import Image

import toolkit
from formats import paths
from formats.errors import StorageError
from formats.verify import verify
from tests.slides.builders import tissue, write_bif, write_series
from tests.slides.test_czi import write_czi
from tests.storage.test_datasets import same_dataset, upload
from tests.support import checksums, clam_file, random_features, rows, slide
from toolkit.slides.readers import dicom_frames
from toolkit.slides.readers.choose import open_slide
from toolkit.slides.readers.staging import NeedsLocalCopy
from toolkit.slides.slide import Box


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_every_kind_of_slide(tmp_path, bucket, scratch):
    folder = tmp_path / "in"
    slide(folder / "deep" / "plain é+#.tif")
    write_series(folder / "series", tissue(1))
    write_series(folder / "no-table", tissue(2), offsets=None, name="IM{}")
    write_bif(folder / "ventana.bif", tissue(3), "RIGHT", 0)
    write_czi(folder / "zeiss.czi", (tissue(4), {"scene": 0}), (tissue(5)[:700], {"scene": 1}))
    Image.fromarray(tissue(6)).save(folder / "picture.png")
    (folder / "notes.txt").write_text("no slide")
    upload(folder, bucket)
    toolkit.tile(folder, tmp_path / "local", slide_mpp=0.5, workers=1)
    (scratch / f"protobag-{paths.process_tag().split('.')[0]}.0-killed").mkdir()

    assert toolkit.tile(str(bucket), f"{bucket}/tiles", slide_mpp=0.5).ok
    assert len(rows(tmp_path / "local")) == 7 and same_dataset(bucket / "tiles", tmp_path / "local")
    assert list(scratch.iterdir()) == []
    assert toolkit.tile(bucket, bucket / "tiles", slide_mpp=0.5, workers=1).skipped == 7


def test_a_bad_object_fails_alone_under_its_own_name(tmp_path, bucket):
    data = slide(tmp_path / "a.tif", side=448).read_bytes()
    (bucket / "good.tif").write_bytes(data)
    for name, content in {"cut.svs": data[:-900], "empty.tif": b"", "text.ndpi": b"text"}.items():
        (bucket / name).write_bytes(content)
    (bucket / "list.csv").write_text("path\ngood.tif\ncut.svs\nempty.tif\ntext.ndpi\ngone.svs\n")
    failures = toolkit.tile(f"{bucket}/list.csv", tmp_path / "out", workers=1).failures
    assert [r.slide_id for r in failures] == ["cut", "empty", "gone", "text"]
    assert all(f"{bucket}/{r.slide_id}." in r.message and "/tmp" not in r.message for r in failures)


@pytest.mark.parametrize("kind", ["tiff", "dicom"])
def test_a_sample_of_tiles_fetches_a_fraction_in_few_requests(tmp_path, bucket, proxy, kind):
    pixels = np.tile(tissue(0, 1024, 1024), (6, 6, 1))
    if kind == "dicom":
        write_series(tmp_path / "in" / "a", pixels, factors=(1, 16))
    else:
        (tmp_path / "in").mkdir()
        options = {"tile": (256, 256), "compression": "jpeg", "resolutionunit": "CENTIMETER"}
        with tifffile.TiffWriter(tmp_path / "in" / "a.tif") as file:
            file.write(pixels, resolution=(2e4, 2e4), **options)
            file.write(pixels[8::16, 8::16], subfiletype=1, **options)
    size = sum(path.stat().st_size for path in upload(tmp_path / "in", bucket).rglob("*"))
    proxy.fetched = 0
    assert toolkit.tile(bucket, tmp_path / "few", max_tiles=5, workers=1).records[0].n_tiles == 5
    assert proxy.fetched < size / 4
    proxy.requests.clear()
    (record,) = toolkit.tile(bucket, tmp_path / "all", workers=1).records
    assert len(proxy.requests) < record.n_tiles / 3


def test_a_large_level_without_an_offset_table_is_staged(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(dicom_frames, "_MOST_BYTES_TO_WALK", 1000)
    write_series(tmp_path / "a", tissue(), offsets=None)
    opened = open_slide(next(upload(tmp_path / "a", bucket).iterdir()))
    with pytest.raises(NeedsLocalCopy):
        opened.read(opened.level_for(1), Box(0, 0, 8, 8))


@pytest.mark.parametrize("after", [2, 4, 9])
def test_a_server_that_stops_damages_no_slide(tmp_path, bucket, proxy, monkeypatch, after):
    upload(slide(tmp_path / "in" / "a.tif", side=2240).parent, bucket)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    proxy.requests.clear()
    proxy.gate = lambda head: len(proxy.requests) <= after
    with pytest.raises(StorageError):
        toolkit.tile(bucket, tmp_path / "out", workers=1)
    assert not list(tmp_path.glob("out/records/*"))


def test_feature_files_are_imported_from_a_bucket(tmp_path, bucket, scratch):
    clam_file(tmp_path / "h5_files" / "a.h5", random_features(0))
    upload(tmp_path / "h5_files", bucket / "h5_files")
    toolkit.import_features(tmp_path / "h5_files", tmp_path / "local", encoder="x")
    for _ in range(2):
        assert toolkit.import_features(f"{bucket}/h5_files", f"{bucket}/out", encoder="x").ok
    assert (checksums(bucket / "out"), verify(bucket / "out")) == (
        checksums(tmp_path / "local"),
        [],
    )
    toolkit.export(f"{bucket}/out", tmp_path / "clam", to="clam")
    assert (tmp_path / "clam" / "h5_files" / "a.h5").exists()
    with pytest.raises(toolkit.Refused, match="must be a local path"):
        toolkit.export(f"{bucket}/out", f"{bucket}/clam", to="clam")
