from pathlib import Path

import pytest

from formats.errors import Refused, SlideError
from toolkit.batch.inputs import slide_id
from toolkit.slides.discover import discover
from toolkit.slides.scale import resolve_mpp


@pytest.mark.parametrize(
    ("name", "expected"),
    [("00123.svs", "00123"), ("A.B-1.c3.SVS", "A.B-1.c3"), ("x.ome.tif", "x"), ("x.v2", "x.v2")],
)
def test_only_known_suffixes_are_stripped(name, expected):
    assert slide_id(name) == expected


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_two_slides_with_one_id_are_refused_by_name(tmp_path):
    touch(tmp_path, "a/s1.svs", "b/s1.ndpi")
    with pytest.raises(Refused, match=r"s1.svs and .*s1.ndpi"):
        discover([tmp_path])


def test_a_slide_of_several_files_is_one_slide(tmp_path):
    touch(
        tmp_path, "m.mrxs", "m/Slidedat.ini", "m/Data0000.dat", "m/label.jpg", "._m.svs", "v_0.jpg"
    )
    (tmp_path / "v.vms").write_text("[Virtual Microscope Specimen]\nImageFile=v_0.jpg\n")
    assert {s.slide_id: len(s.files) for s in discover([tmp_path])} == {"m": 4, "v": 2}


def test_a_dicom_series_has_one_id_whichever_file_is_given(data):
    folder = data / "slides" / "dicom-series"
    (whole,) = discover([folder])
    assert (whole.slide_id, len(whole.files)) == ("dicom-series", 2)
    assert discover([folder / "boxes_1.dcm"]) == [whole]


@pytest.mark.parametrize(
    ("stated", "listed", "fallback", "expected"),
    [
        ((0.25, 0.25), None, 0.5, (0.25, "metadata")),
        ((0.25, 0.25), 0.3, 0.5, (0.3, "table")),
        (None, None, 0.5, (0.5, "option")),
        ((264.6, 264.6), None, 0.5, (0.5, "option")),
    ],
)
def test_where_the_scale_comes_from(stated, listed, fallback, expected):
    assert resolve_mpp(Path("a"), stated, listed=listed, fallback=fallback) == expected


@pytest.mark.parametrize(
    "stated", [None, (352.8, 352.8), (0.0502, 0.0502), (0.0, 0.0), (0.25, 0.5)]
)
def test_a_missing_or_absurd_scale_fails_with_the_remedy(stated):
    with pytest.raises(SlideError, match="--mpp-table"):
        resolve_mpp(Path("a"), stated, listed=None, fallback=None)
