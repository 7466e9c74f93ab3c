import numpy as np
import polars as pl
from PIL import Image

import toolkit
from toolkit.slides.synthetic import write_slide
from toolkit.tasks.familiarity import Familiarity

PATCH, PATCHES_A_SIDE = 186, 5  # a patch of 96 pixels at 0.972 mpp, enlarged to 0.5


def test_a_new_hospital_is_not_unfamiliar_for_being_new():
    rng = np.random.default_rng(0)
    sites = np.arange(2400) // 20
    means = 3 + 0.7 * rng.normal(size=(120, 16))[sites] + rng.normal(size=(2400, 16))
    known = Familiarity.fit(means[:800], np.arange(800), sites[:800])
    assert 0.02 < known.unfamiliar(means[800:]).mean() < 0.15
    assert known.unfamiliar(rng.normal(size=(100, 16))).all()


def test_the_stored_description_has_far_fewer_rows_than_slides():
    means = np.random.default_rng(0).normal(size=(20, 64))
    known = Familiarity.fit(means, np.arange(20), np.zeros(20, int))
    assert known.axes.shape == (4, 64)
    assert Familiarity.fit(means, np.arange(20) % 7, np.zeros(20, int)) is None


def compose(path, folder, kind, rng):
    files = sorted((folder / kind).iterdir())
    patches = [
        Image.open(files[at]).resize((PATCH, PATCH))
        for at in rng.permutation(len(files))[: PATCHES_A_SIDE**2]
    ]
    rows = np.reshape(patches, (PATCHES_A_SIDE, PATCHES_A_SIDE, PATCH, PATCH, 3))
    write_slide(path, np.ascontiguousarray(np.hstack(np.hstack(rows))), 0.5)


def test_a_lymph_node_model_flags_skin_and_ki67(data, tmp_path):
    rng, kinds = np.random.default_rng(0), ["normal", "tumour"] * 10
    for number, kind in enumerate(kinds):
        compose(tmp_path / f"slides/{number}.tif", data / "pcam/train", kind, rng)
    for number, kind in enumerate(kinds[:6]):
        compose(tmp_path / f"new/{number}.tif", data / "pcam/train", kind, rng)
    toolkit.embed(tmp_path / "slides", tmp_path / "features", max_tiles=16)
    labels = pl.DataFrame({"slide_id": range(20), "case_id": range(20), "label": kinds})
    toolkit.train(tmp_path / "features", run := tmp_path / "run", labels=labels, folds=2, epochs=2)
    others = [data / "slides/cmu-1-small-region.svs", data / "slides/OS-2-ndpi.ome.tif"]
    table = toolkit.load_model(run).predict([tmp_path / "new", *others])
    flags = dict(table["slide_id", "unfamiliar"].rows())
    assert flags.pop("cmu-1-small-region") and flags.pop("OS-2-ndpi")
    assert sum(flags.values()) <= 2
