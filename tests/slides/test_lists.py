"""A table of paths in place of a folder."""

import pytest

from formats.errors import Refused
from tests.slides.builders import tissue, write_series
from tests.support import rows, slide
from toolkit.slides.discover import discover
from toolkit.workflows.tile import tile


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    for seed, name in enumerate(["east/1.tif", "west/1.tif", "west/e\u0301.tif"]):
        slide(folder / name, side=896, seed=seed)
    write_series(folder / "series", tissue())
    return folder


def found(folder, text):
    (table := folder / "slides.csv").write_text(text)
    return [
        (each.slide_id, str(each.files[0].relative_to(folder)), each.listed_mpp)
        for each in discover([table])
    ]


def test_paths_are_relative_absolute_or_urls(archive):
    lines = ["Slide ID;Path;MPP", "007;east\\1.tif;0,25", f";{archive}/west/1.tif;NA"]
    lines += [f"c;{archive.as_uri()}/series;", ";west/\u00e9.tif;"]
    assert found(archive, "\n".join(lines)) == [
        ("007", "east/1.tif", 0.25),
        ("1", "west/1.tif", None),
        ("e\u0301", "west/e\u0301.tif", None),
        ("c", "series/1.dcm", None),
    ]


def test_the_files_of_a_series_are_one_slide(archive):
    text = "path,slide_id\nseries/4.dcm,x\nseries/1.dcm,x\n"
    assert found(archive, text) == [("x", "series/1.dcm", None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slide_id,label\na,b", "no column `path`"),
        ("path,slide_id", "lists no slide"),
        ("path\neast/1.tif\nwest/1.tif", "Two files have the slide id 1"),
        ("path,slide_id\neast/1.tif,a\nwest/1.tif,a", "Two files have the slide id a"),
        ("path,slide_id\neast/1.tif,a\nwest/../east/1.tif,b", "both a and b"),
        ("path,slide_id\nwest,a", "holds several slides"),
        ("path,slide_id\neast/1.tif,a\n,b", "gives b no path"),
        ("path,slide_id\neast/1.tif,a/b", "without a slash"),
        ("path\n1.tif\n2.tif", "None of the paths"),
        ("path\nhttps://example.org/1.tif", "not supported"),
    ],
)
def test_an_unclear_table_is_refused(archive, text, cause):
    with pytest.raises(Refused, match=cause):
        found(archive, text + "\n")


def test_scales_apply_and_a_bad_row_fails_alone(archive, tmp_path, caplog):
    table, out = tmp_path / "slides.tsv", tmp_path / "out"
    lines = ["east/1.tif\ta\t0.25", "west/1.tif\tb\tabout 1", "gone.svs\tc\t"]
    table.write_text("path\tslide_id\tmpp\n" + "".join(f"{archive}/{line}\n" for line in lines))
    failures = tile(table, out, workers=1).failures
    assert ["about 1" in failures[0].message, "gone.svs" in failures[1].message] == [True, True]
    assert (rows(out)["a"]["extent"], rows(out)["a"]["mpp_source"]) == (448, "table")

    table.write_text(f"path\tslide_id\n{archive}/west/1.tif\ta\n")
    with pytest.raises(Refused, match="already has a slide a"):
        tile(table, out, workers=1)
    table.write_text(f"path\tslide_id\n{archive}/west/1.tif\tb\n")
    assert tile(table, out, workers=1).ok
    assert "no longer in the input, such as a" in caplog.text
