import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch

from formats import run as runs
from formats.dataset import Dataset
from formats.errors import Refused
from formats.recipe import Tiling
from tests.movl.pictures import box, picture, save
from tests.support import manifest, toolkit
from toolkit.cohort.protocol import Protocol
from toolkit.cohort.sources import Sources
from toolkit.embedding.encoder import Normalise
from toolkit.embedding.frozen import Frozen
from toolkit.embedding.registry import load_encoder
from toolkit.models.mil.heads import settings_for
from toolkit.models.movl.adapted import load_adapted
from toolkit.models.movl.data.source import ImageSource
from toolkit.models.movl.offsets import with_offsets
from toolkit.tables.options import LabelOptions
from toolkit.tiling.step import tile
from toolkit.workflows import train as slide_models
from toolkit.workflows.cluster import cluster
from toolkit.workflows.embed import embed, resolve_encoder
from toolkit.workflows.predict import predict
from toolkit.workflows.sharing import merge, pack, pack_run
from toolkit.workflows.train_movl import train_movl


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiled, settings):
    """Learns from s0, chooses its epoch on s1, is tested on s2, and never meets s3."""
    folder = tmp_path_factory.mktemp("run")
    for number in range(3):
        (folder / f"s{number}.geojson").write_text(json.dumps([box("Left", 0, 560)]))
    (folder / "t.csv").write_text("slide_id,split\ns0,train\ns1,val\ns2,test")
    source = ImageSource(
        images=tiled / "tiles", labels=folder / "t.csv", annotations=folder, background="Right"
    )
    train_movl(source, folder / "run", settings=settings(precision="fp32"))
    return folder / "run"


@pytest.fixture(scope="module")
def features(run, tiled, backbone):
    embed([tiled / "tiles"], run.parent / "features", encoder=f"{run}@{backbone}", precision="fp32")
    return run.parent / "features"


def test_slides_tiles_and_features_give_the_scored_rows(tmp_path, run, tiled, features, backbone):
    scored = pl.read_csv(run / runs.PREDICTIONS)
    for source in (tiled / "slides/s2.tif", tiled / "tiles", features):
        result = predict(run, [source], tmp_path / "p.csv", encoder=backbone)
        table = pl.read_csv(tmp_path / "p.csv").filter(slide_id="s2")
        assert not result.failures
        assert len(table) == Dataset(features).records["s2"].n_tiles
        assert all(f"s2_{x}_{y}" == name for name, x, y in table["image_id", "x", "y"].rows())
        both = scored.join(table, on="image_id")
        assert len(both) == len(scored)
        assert np.allclose(both["p_Left"], both["p_Left_right"], atol=1e-4)
        assert both["unfamiliar"].to_list() == both["unfamiliar_right"].to_list()
        assert both["unfamiliar"].is_not_null().all()


def test_every_input_gets_a_row_and_failures_set_the_status(tmp_path, run, backbone):
    save(tmp_path / "in/=good.png", picture("red", 0))
    (tmp_path / "in/bad.png").write_text("no image")
    (tmp_path / "in/broken.svs").write_text("no slide")
    done = toolkit(
        "predict", run, tmp_path / "in", "--out", tmp_path / "p.csv", "--encoder", backbone
    )
    assert done.returncode == 1, done.stderr
    table = pl.read_csv(tmp_path / "p.csv")
    expected = [("'=good", "ok"), ("bad", "failed"), ("broken", "failed")]
    assert table["image_id", "status"].rows() == expected
    assert table["predicted"].is_null().to_list() == table["message"].is_not_null().to_list()


def test_medmnist_images_need_no_labels(tmp_path, run, backbone):
    np.savez(tmp_path / "a.npz", test_images=np.stack([picture("red", 0), picture("blue", 0)]))
    table = predict(run, [tmp_path / "a.npz"], tmp_path / "p.csv", encoder=backbone).table
    assert table["image_id", "status"].rows() == [("test_0", "ok"), ("test_1", "ok")]


def test_another_backbone_or_scale_is_refused(tmp_path, run, tiled, backbone):
    with pytest.raises(Refused, match="local folder"):
        resolve_encoder(str(run))
    with pytest.raises(Refused, match="original backbone"):
        resolve_encoder(f"{run}@resnet18")
    tile([tiled / "slides/s0.tif"], tmp_path / "coarse", tiling=Tiling(mpp=1, size=160), workers=1)
    with pytest.raises(Refused, match="mpp"):
        predict(run, [tmp_path / "coarse"], tmp_path / "p.csv", encoder=backbone)


@torch.no_grad()
def test_a_run_embeds_with_its_prompt_and_says_so(run, features, backbone):
    adapted, plain = load_adapted(runs.read_model(run), run, backbone), load_encoder(backbone)
    pixels = torch.from_numpy(picture("red", 0, (32, 32)))[None]
    normalise = Normalise(plain)
    images = pixels.permute(0, 3, 1, 2) * normalise.scale + normalise.shift
    found = Frozen(adapted.encoder(), torch.device("cpu"), "fp32")(pixels)
    shifted = with_offsets(plain, torch.tensor(adapted.model.weights["offsets"]))
    assert torch.allclose(found, shifted.module(adapted.prompt(images)), atol=1e-4)
    assert not torch.allclose(found, plain.module(adapted.prompt(images)), atol=1e-2)

    fingerprint = Dataset(features).recipe.fingerprint()
    assert "MoVL" in fingerprint["architecture"]
    assert fingerprint["weights"] != plain.weights
    for file in (features / "dataset.json", run / runs.MODEL, run / runs.RUN):
        assert str(run.parent.parent).encode() not in file.read_bytes()


def test_a_packed_run_knows_a_renamed_slide(tmp_path, run, tiled, backbone):
    pack_run(run, tmp_path / "packed")
    for old, new in (("s0", "a"), ("s3", "b")):
        shutil.copy(tiled / f"slides/{old}.tif", tmp_path / f"{new}.tif")
    slides = sorted(tmp_path.glob("*.tif"))
    embed(slides, tmp_path / "out", encoder=f"{tmp_path / 'packed'}@{backbone}")
    assert manifest(tmp_path / "out")["encoder_saw"].to_list() == [1, None]


@pytest.mark.parametrize("tested", ["s0", "s1", "s2"])
def test_train_scores_no_slide_that_movl_saw(tmp_path, features, tested):
    rows = [f"s{n},{'ab'[n % 2]},p{n},{'test' if f's{n}' == tested else 'train'}" for n in range(4)]
    (tmp_path / "t.csv").write_text("\n".join(["slide_id,label,case_id,split", *rows]))
    options = LabelOptions(split_column="split")
    sources = Sources(inputs=[features], labels=tmp_path / "t.csv", label_options=options)
    chosen = {"settings": settings_for("protomixer", "default", epochs=1), "protocol": Protocol()}
    if tested == "s2":
        assert slide_models.train(sources, tmp_path / "run", k=2, **chosen)["n_slides"] == 4
    else:
        with pytest.raises(Refused, match=f"(?s)MoVL.*{tested}|{tested}.*MoVL"):
            slide_models.train(sources, tmp_path / "run", k=2, **chosen)


def test_the_mark_survives_packing_and_merging(tmp_path, features):
    cluster(features, tmp_path / "bags", k=2)
    pack(tmp_path / "bags", tmp_path / "pack", site="here", keep_ids=True)
    merge([tmp_path / "pack"], tmp_path / "merged")
    assert manifest(tmp_path / "merged")["encoder_saw"].to_list() == [1, 1, None, None]
