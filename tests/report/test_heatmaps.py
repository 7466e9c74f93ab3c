import json

import numpy as np
import pytest
from PIL import Image

import toolkit
from formats.records import Record
from toolkit.models.movl.data.source import ImageSource
from toolkit.models.movl.settings import MovlSettings
from toolkit.report.heatmaps import HeatMaps, Painter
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
    toolkit.embed([folder / "slides"], folder / "features", encoder="resnet18")
    return folder


def assert_lights_up(folder, measure):
    features = json.loads((folder / "new.geojson").read_bytes())["features"]
    values = {
        tuple(f["geometry"]["coordinates"][0][0]): f["properties"]["measurements"][measure]
        for f in features
    }
    assert len(values) == 16
    assert set(sorted(values, key=values.get)[-4:]) == LESION
    picture = np.asarray(Image.open(folder / "new.png")).astype(int)
    warmth = (picture[..., 0] - picture[..., 2])[:1024, :1024]
    assert warmth[:512, 512:].mean() > max(warmth[512:].mean(), warmth[:, :512].mean()) + 20


@pytest.mark.parametrize(
    ("model", "guided"), [("protomixer", False), ("protomixer", True), ("abmil", False)]
)
def test_a_slide_models_map_lights_up_on_the_lesion(cohort, tmp_path, model, guided):
    toolkit.train(
        toolkit.Sources(inputs=[cohort / "features"], labels=cohort / "labels.csv"),
        tmp_path / "run",
        settings=toolkit.settings_for(model),
        protocol=toolkit.Protocol(folds=2),
        guided=guided,
    )
    options = {"heatmaps": tmp_path / "maps", "heatmap_class": "lesion"}
    toolkit.predict(tmp_path / "run", [cohort / "new.tif"], tmp_path / "p.csv", **options)
    assert_lights_up(tmp_path / "maps", "contribution to lesion")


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
    toolkit.write_report([tmp_path / "run"], tmp_path / "report.html")
    assert 'alt="Prompt"' in (tmp_path / "report.html").read_text()


def test_geojson_counts_from_qupaths_origin(tmp_path):
    record = Record(slide_id="a/b", details={"bounds_x": 1000, "bounds_y": 2000, "extent": 448})
    painter = Painter(HeatMaps(tmp_path), ["x", "y"], [])
    painter.probabilities(record, np.array([[1448, 2000]]), np.array([[0.25, 0.75]]))
    (feature,) = json.loads(next(tmp_path.glob("a_b-*.geojson")).read_bytes())["features"]
    assert feature["geometry"]["coordinates"] == [
        [[448, 0], [896, 0], [896, 448], [448, 448], [448, 0]]
    ]
