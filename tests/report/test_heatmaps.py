import base64
import io
import json
import re
import shutil

import numpy as np
import polars as pl
import pytest
from PIL import Image

import toolkit
from formats.records import Record
from tests.browser import DESKTOP, PHONE
from tests.support import psnr
from toolkit.models.movl.data.source import ImageSource
from toolkit.models.movl.settings import MovlSettings
from toolkit.report.attributions import TileValues
from toolkit.report.colours import UNSCORED
from toolkit.report.map_files import geojson
from toolkit.report.maps import place
from toolkit.report.pictures import MOST_PATCHES, PATCH_SIDE, patches_of
from toolkit.slides.synthetic import GLASS, draw_slide, write_slide
from toolkit.workflows.train_movl import train_movl

SIDE = 896
LESION = {(x, y) for x in (448, 672) for y in (0, 224)}


def tissue(seed, lesion):
    """Synthetic stroma from edge to edge, with crowded nuclei in the tiles of `lesion`."""
    pixels = draw_slide(2 * SIDE, seed)[448:-448, 448:-448]
    for x, y in lesion:
        pixels[y : y + 224, x : x + 224] = draw_slide(672, seed + x + y, lesion=True)[
            224:-224, 224:-224
        ]
    assert not (pixels == GLASS).all(2).any()
    return np.ascontiguousarray(pixels)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("cohort"), ["slide_id,case_id,label"]
    for seed in range(10):
        lesion = {(224 * (seed % 4), y) for y in (224, 448, 672)} if seed % 2 else ()
        write_slide(folder / "slides" / f"{seed}.tif", tissue(seed, lesion), 0.5)
        lines.append(f"{seed},{seed},{'lesion' if lesion else 'normal'}")
    (folder / "labels.csv").write_text("\n".join(lines))
    write_slide(folder / "new.tif", tissue(99, LESION), 0.5)
    write_slide(folder / "clear.tif", tissue(99, ()), 0.5)
    toolkit.embed([folder / "slides"], folder / "features", encoder="resnet18")
    return folder


def values_in(path, measure="contribution to lesion"):
    return {
        tuple(f["geometry"]["coordinates"][0][0]): f["properties"]["measurements"][measure]
        for f in json.loads(path.read_bytes())["features"]
    }


def tint(picture, lesion):
    """How far a heat map's PNG is from the plain slide."""
    plain = Image.fromarray(tissue(99, lesion)).resize((1024, 1024))
    return np.asarray(Image.open(picture)).astype(int)[:1024, :1024] - np.asarray(plain)


def assert_lights_up(folder, measure):
    values = values_in(folder / "new.geojson", measure)
    assert len(set(values.values())) > 8 or max(values.values()) == 1
    assert set(sorted(values, key=values.get)[-4:]) == LESION
    warmth = tint(folder / "new.png", LESION) @ [1, 0, -1]
    assert warmth[:512, 512:].mean() > max(warmth[512:].mean(), warmth[:, :512].mean()) + 20


def train(cohort, out, model, **options):
    toolkit.train(
        toolkit.Sources(inputs=[cohort / "features"], labels=cohort / "labels.csv"),
        out,
        settings=toolkit.settings_for(model),
        protocol=toolkit.Protocol(folds=2),
        **options,
    )


@pytest.fixture(scope="module")
def maps(cohort):
    train(cohort, cohort / "run", "protomixer")
    (cohort / "broken.svs").touch()
    labels = pl.DataFrame({"slide_id": ["new", "clear", "1"], "label": ["lesion"] * 3})
    inputs = [cohort / name for name in ("new.tif", "clear.tif", "slides/1.tif", "broken.svs")]
    options = {"heatmaps": cohort / "maps", "labels": labels, "work": cohort / "work"}
    toolkit.predict(cohort / "run", inputs, cohort / "p.csv", **options)
    return cohort / "maps"


def test_a_lesion_lights_up_and_a_negative_slide_keeps_its_own_colours(maps):
    assert_lights_up(maps, "contribution to lesion")
    assert np.abs(tint(maps / "clear.png", ())).mean() < 7
    assert np.abs(tint(maps / "new.png", LESION))[:512, 512:].mean() > 20
    # The same tissue has the same value, whatever else is on its slide.
    with_lesion, without = (values_in(maps / f"{name}.geojson") for name in ("new", "clear"))
    assert with_lesion[0, 672] == pytest.approx(without[0, 672], abs=0.02)


@pytest.mark.parametrize(("model", "guided"), [("protomixer", True), ("abmil", False)])
def test_other_slide_models_maps_light_up_on_the_lesion(cohort, tmp_path, model, guided):
    train(cohort, tmp_path / "run", model, guided=guided)
    toolkit.predict(tmp_path / "run", cohort / "new.tif", tmp_path / "p.csv", heatmaps=tmp_path)
    assert_lights_up(tmp_path, "contribution to lesion")


def test_tissue_that_was_not_scored_is_greyed_out(browser, cohort, maps, tmp_path):
    (regions := tmp_path / "regions").mkdir()
    lower_half = [[0, 448], [SIDE, 448], [SIDE, SIDE], [0, SIDE], [0, 448]]
    shape = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [lower_half]}}
    (regions / "new.geojson").write_text(json.dumps([shape]))
    model = toolkit.load_model(cohort / "run")
    table = model.predict(cohort / "new.tif", regions=regions, heatmaps=tmp_path)
    assert "Drawn regions" in table["message"][0]
    change = np.abs(tint(tmp_path / "new.png", LESION))
    assert change[:500].mean() > 20 and change[524:].mean() < 7
    browser.open(tmp_path / "new.html")
    assert "Scored on 8 tiles" in browser.texts("header")[0]
    alpha = (
        "byId('overlay').getContext('2d').getImageData(byId('overlay').width / 2, {}, 1, 1).data[3]"
    )
    assert browser.run(alpha.format(50)) == UNSCORED[3]
    assert browser.run(alpha.format("byId('overlay').height - 50")) < 100


def first_region(page):
    """Its picture, and the part of the slide that the page says it shows."""
    pattern = r'surroundings" data-box="([^"]+)" src="data:image/jpeg;base64,([^"]+)"'
    box, data = re.search(pattern, page.read_text()).groups()
    x, y, width, height = map(int, box.split())
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(data))))
    return picture, tissue(99, LESION)[y : y + height, x : x + width]


def test_a_page_takes_the_best_pictures_and_values_that_are_at_hand(cohort, maps, tmp_path):
    def page_from(name):
        out = tmp_path / "maps"
        toolkit.predict(cohort / "run", tmp_path / name, tmp_path / "p.csv", heatmaps=out)
        return out / "new.html", set(values_in(out / "new.geojson").values())

    assert psnr(*first_region(maps / "new.html")) > 28
    toolkit.tile(cohort / "new.tif", tmp_path / "tiles")
    toolkit.embed(tmp_path / "tiles", tmp_path / "features", encoder="resnet18")
    toolkit.cluster(tmp_path / "features", tmp_path / "bags")
    page, values = page_from("bags")
    assert psnr(*first_region(page)) > 28
    assert len(values) == 16
    for name in ("tiles", "features"):
        shutil.rmtree(tmp_path / name)
    page, values = page_from("bags")
    assert len(values) == 8
    assert "no picture of its tissue" in page.read_text()
    assert "the value of its prototype" in page.read_text()


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_a_page_states_the_case_and_finds_its_regions(browser, maps, size):
    browser.open(maps / "new.html", size)
    (header,) = browser.texts("header")
    for text in ("new", "Label: lesion", "threshold for lesion is 0.5", "Not seen in training"):
        assert text in header
    assert browser.texts(".headline") == ["lesion"]
    assert browser.run("document.documentElement.scrollWidth") <= size[0]
    browser.click("[data-tile]")
    x, y, zoom = browser.run("[view.x, view.y, view.zoom]")
    assert (x - 112, y - 112) in LESION
    assert browser.run("viewer.getBoundingClientRect().top") >= 0
    microns = float(browser.texts("#scale")[0].split()[0])
    length = browser.run("document.querySelector('#scale i').getBoundingClientRect().width")
    assert length / zoom * 0.5 == pytest.approx(microns, rel=0.01)
    shares = [float(text.split()[0]) for text in browser.texts("#prototypes td:nth-child(2)")]
    assert sum(shares) == pytest.approx(100, abs=4)
    assert not browser.problems


def test_the_slide_follows_mouse_and_keys(browser, maps):
    def warmth():
        """In the middle of the lesion, while all of the slide is in view."""
        zoom, (x, y) = browser.run("view.zoom"), browser.centre("#viewer")
        left, top = round(x + 120 * zoom), round(y - 330 * zoom)
        return (browser.screenshot()[top : top + 100, left : left + 100] @ [1, 0, -1]).mean()

    browser.open(maps / "new.html")
    usual, whole = warmth(), browser.run("view.zoom")
    browser.press("o")
    plain = warmth()
    assert plain == pytest.approx((tissue(99, LESION)[118:272, 568:722] @ [1, 0, -1]).mean(), abs=4)
    browser.press("[")
    assert plain + 20 < warmth() < usual

    x, y = browser.centre("#viewer")
    browser.mouse("Wheel", x + 100, y, deltaX=0, deltaY=-400)
    centre, zoom = browser.run("[view.x, view.zoom]")
    assert zoom > 2 * whole
    assert centre + 100 / zoom == pytest.approx(448 + 100 / whole, abs=2)  # under the pointer
    browser.drag((x, y), (x + 50, y))
    browser.press("ArrowLeft")
    assert browser.run("view.x") == pytest.approx(centre - 130 / zoom, abs=1)
    browser.press("0")
    browser.press("+")
    assert browser.run("[view.x, view.zoom]") == pytest.approx([448, 1.5 * whole])
    assert not browser.problems


def test_the_slide_follows_fingers(browser, maps):
    browser.open(maps / "new.html", PHONE)
    (x, y), whole = browser.centre("#viewer"), browser.run("view.zoom")
    browser.touch([(x - 40, y), (x + 40, y)], [(x - 120, y), (x + 120, y)])
    centre, zoom = browser.run("[view.y, view.zoom]")
    assert zoom == pytest.approx(3 * whole, rel=0.02)
    browser.touch([(x, y)], [(x, y - 60)])
    assert browser.run("view.y") == pytest.approx(centre + 60 / zoom, abs=2)


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_the_index_sorts_and_filters(browser, maps, size):
    def listed():
        rows = "[...document.querySelectorAll('tbody tr:not([hidden])')]"
        return browser.run(f"{rows}.map(row => row.dataset.id)")

    browser.open(maps / "index.html", size)
    assert listed()[2:] == ["clear", "broken"]
    assert browser.run("document.documentElement.scrollWidth") <= size[0]
    assert "seen in training" in browser.texts("tr[data-id='1']")[0]
    browser.click("[data-sort=disagreement]")
    assert listed()[::3] == ["clear", "broken"]
    browser.click("[name=odds]")
    assert listed() == ["clear"]
    browser.click("[name=odds]")
    browser.click("[name=least]")
    browser.send("Input.insertText", text="0.5")
    assert sorted(listed()) == ["1", "new"]
    assert not browser.problems


def test_movls_map_lights_up_and_its_report_shows_the_prompt(cohort, tmp_path):
    for seed in range(20):
        name = ("normal", "lesion")[seed % 2]
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        tile = draw_slide(672, seed, lesion=name == "lesion")[224:-224, 224:-224]
        Image.fromarray(tile).save(tmp_path / "images" / name / f"{seed}.png")
    settings = MovlSettings(epochs=4, batch_size=4)
    train_movl(ImageSource(images=tmp_path / "images"), tmp_path / "run", settings=settings)
    options = {"heatmaps": tmp_path / "maps", "heatmap_class": "lesion"}
    toolkit.predict(tmp_path / "run", [cohort / "new.tif"], tmp_path / "p.csv", **options)
    assert_lights_up(tmp_path / "maps", "probability of lesion")
    assert " of 16 tiles: lesion" in (tmp_path / "maps" / "new.html").read_text()
    assert 'href="./new.html"' in (tmp_path / "maps" / "index.html").read_text()
    toolkit.write_report([tmp_path / "run"], tmp_path / "report.html")
    assert 'alt="Prompt"' in (tmp_path / "report.html").read_text()


def test_geojson_counts_from_qupaths_origin():
    record = Record(slide_id="a", details={"bounds_x": 1000, "bounds_y": 2000, "extent": 448})
    found = TileValues(place(record, np.array([[1448, 2000]])), np.array([[0.75]]))
    (feature,) = json.loads(geojson(found, ["x"], np.ones(1)))["features"]
    assert feature["geometry"]["coordinates"] == [
        [[448, 0], [896, 0], [896, 448], [448, 448], [448, 0]]
    ]


@pytest.mark.parametrize("step", [448, 9000])
def test_the_pictures_of_a_large_slide_cover_its_tiles_in_bounded_pixels(step):
    corners = step * np.argwhere(np.ones((min(110, 200_000 // step),) * 2))
    views = patches_of(place(Record(slide_id="a", details={"extent": 448}), corners))
    assert 0 < len(views) <= MOST_PATCHES
    assert max(max(view.size) for view in views) == PATCH_SIDE
    starts, sizes = np.hsplit(np.array([view.box for view in views]), 2)
    ends = corners[:, None] + 447
    assert ((ends >= starts) & (ends < starts + sizes)).all(axis=2).any(axis=1).all()
