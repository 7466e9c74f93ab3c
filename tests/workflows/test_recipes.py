"""A site follows the centre's recipe, or is refused before any work."""

import json

import pytest
from msgspec.structs import replace

from formats.dataset import Dataset
from formats.errors import Refused
from formats.files import write_json
from formats.recipe import RecipeFile, Tiling
from tests.support import slide
from toolkit.workflows.cluster import cluster
from toolkit.workflows.embed import embed
from toolkit.workflows.recipes import read_recipe, write_recipe
from toolkit.workflows.sharing import pack
from toolkit.workflows.tile import tile

TILING = Tiling(mpp=0.6, size=128, max_tiles=6, codec="png")


@pytest.fixture(scope="module")
def centre(tmp_path_factory):
    """Bags for which no setting is the default."""
    folder = tmp_path_factory.mktemp("centre")
    slide(folder / "patient-17.tif", side=672)
    options = {"encoder": "resnet18", "precision": "fp32", "tiling": TILING}
    embed(folder / "patient-17.tif", folder / "features", **options)
    cluster(folder / "features", folder / "bags", k=3, normalize=True, seed=5)
    write_recipe(folder / "bags", folder / "recipe.json")
    return folder


def test_a_site_makes_the_centres_kind_of_bags(centre, tmp_path):
    recipe = centre / "recipe.json"
    embed(centre / "patient-17.tif", tmp_path / "features", recipe=recipe)
    cluster(tmp_path / "features", tmp_path / "bags", recipe=recipe)
    assert Dataset(tmp_path / "bags").recipe == Dataset(centre / "bags").recipe
    assert json.loads(recipe.read_text()).keys() == {"format", "recipe"}
    assert "patient" not in recipe.read_text()


def test_a_site_may_change_what_does_not_keep_data_apart(centre, tmp_path):
    embed(centre / "patient-17.tif", tmp_path, recipe=centre / "bags", max_tiles=4)
    assert Dataset(tmp_path).recipe.tiling == replace(TILING, max_tiles=4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"mpp": 0.5}, "mpp: 0.6"), ({"encoder": "resnet50-trunc"}, "other weights")],
)
def test_embed_refuses_another_setting(centre, tmp_path, options, cause):
    with pytest.raises(Refused, match=cause):
        embed(centre / "patient-17.tif", tmp_path / "out", recipe=centre / "recipe.json", **options)
    assert not (tmp_path / "out").exists()


def test_the_same_weights_prepared_otherwise_are_refused(centre, tmp_path):
    recipe = read_recipe(centre / "bags").recipe
    other = replace(recipe.embedding, preprocessing="256x256 bicubic")
    write_json(tmp_path / "r.json", RecipeFile(recipe=replace(recipe, embedding=other)))
    with pytest.raises(Refused, match="preprocessing: 256x256"):
        embed(centre / "patient-17.tif", tmp_path / "out", recipe=tmp_path / "r.json")


def test_earlier_steps_that_differ_are_refused(centre, cohort, tmp_path):
    recipe, out = centre / "recipe.json", tmp_path / "out"
    tile(centre / "patient-17.tif", tmp_path / "tiles")
    with pytest.raises(Refused, match="size: 128"):
        embed(tmp_path / "tiles", out, recipe=recipe)
    with pytest.raises(Refused, match="not made the same way"):
        cluster(cohort.features, out, recipe=recipe)
    with pytest.raises(Refused, match="k: 3"):
        cluster(centre / "features", out, recipe=recipe, k=8)
    with pytest.raises(Refused, match="says nothing of bags"):
        cluster(centre / "features", out, recipe=centre / "features")
    assert not out.exists()


def test_runs_models_and_packs_hold_recipes(cohort, run, tmp_path):
    pack(run, tmp_path / "model")
    pack(cohort.bags, tmp_path / "pack", site="a")
    expected = Dataset(cohort.bags).recipe.fingerprint()
    for path in (run, tmp_path / "model", tmp_path / "pack"):
        assert read_recipe(path).recipe.fingerprint() == expected
    with pytest.raises(Refused, match="holds no recipe"):
        read_recipe(cohort.labels)
    with pytest.raises(Refused, match="not an earlier recipe"):
        write_recipe(run, cohort.labels)


def test_a_guided_recipe_needs_its_guide(cohort, run, tmp_path):
    cluster(cohort.features, guided := tmp_path / "guided", guide=run)
    write_recipe(guided, recipe := tmp_path / "recipe.json")
    with pytest.raises(Refused, match="give it with --guide"):
        cluster(cohort.features, tmp_path / "a", recipe=recipe)
    with pytest.raises(Refused, match="guide: "):
        cluster(cohort.features, tmp_path / "a", recipe=cohort.bags, guide=run)
    cluster(cohort.features, tmp_path / "a", recipe=recipe, guide=run)
    cluster(cohort.features, tmp_path / "b", recipe=guided)
    assert (
        Dataset(tmp_path / "a").recipe == Dataset(tmp_path / "b").recipe == Dataset(guided).recipe
    )
