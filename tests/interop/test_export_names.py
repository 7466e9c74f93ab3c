import h5py
import numpy as np
import pytest

from tests.support import clam_file, feature_dataset, random_features
from toolkit.embedding.presets import PRESETS
from toolkit.interop.encoder_names import find_encoder, stamp_name, trident_name
from toolkit.interop.exporting import export
from toolkit.interop.importing import import_features


@pytest.mark.parametrize(
    ("name", "width", "trident", "stamp"),
    [
        ("uni", 1024, "uni_v1", "uni"),
        ("UNI2-h", 1536, "uni_v2", "uni2"),
        ("uni2-0a1b2c3d", 1536, "uni_v2", "uni2"),
        ("prov-gigapath", 1536, "gigapath", "gigapath"),
        ("h-optimus-0", 1536, "hoptimus0", "h-optimus-0"),
        ("hoptimus1", 1536, "hoptimus1", "h-optimus-1"),
        ("conch_v15", 768, "conch_v15", "conch1_5"),
        ("resnet50-trunc", 1024, "resnet50", "resnet50-trunc"),
        ("resnet50", 1024, "resnet50", "resnet50-trunc"),
        ("resnet50", 2048, "resnet50_2048d", "resnet50"),
        ("virchow", 2560, "virchow", "virchow-full"),
        ("virchow", 1280, "virchow-cls_1280d", "virchow"),
        ("virchow2", 1280, "virchow2-cls", "virchow2"),
        ("chief-ctranspath", 768, "ctranspath", "chief-ctranspath"),
        ("midnight", 3072, "midnight_3072d", "midnight"),
        ("midnight12k", 1536, "midnight12k", "midnight-cls"),
        ("reddino", 1024, "reddino_1024d", "red-dino"),
        ("keep-finetuned", 768, "keep-finetuned", "keep_finetuned"),
        ("uni-finetuned", 1024, "uni-finetuned", "uni_finetuned"),
        ("mine-facade", 64, "mine-facade", "mine_facade"),
        ("..", 64, "_.", "_."),
    ],
)
def test_encoders_get_the_names_that_each_tool_looks_for(name, width, trident, stamp):
    assert trident_name(name, width) == trident
    assert stamp_name(name, width) == (stamp, width)


def test_every_pathology_preset_has_its_other_names():
    for name, preset in PRESETS.items():
        names = find_encoder(name, preset.width)
        assert name == "resnet18" or (names.ours, names.width) == (name, preset.width)


def test_stamp_gets_the_class_token_of_virchow2_and_trident_all_of_it(tmp_path, caplog):
    features = random_features(0, 4, 2560)
    source = feature_dataset(tmp_path, {"a": features}, encoder="virchow2", slide_mpp=0.25)
    export(source, tmp_path / "stamp", to="stamp")
    with h5py.File(tmp_path / "stamp/virchow2/a.h5") as file:
        assert np.array_equal(file["feats"], features[:, :1280].astype(np.float16))
    assert "class token alone" in caplog.text
    export(source, tmp_path / "trident", to="trident")
    with h5py.File(tmp_path / "trident/20x_224px_0px_overlap/features_virchow2/a.h5") as file:
        assert np.array_equal(file["features"], features)
        assert dict(file["coords"].attrs) == {
            "patch_size": 224,
            "patch_size_level0": 448,
            "level0_magnification": 40,
            "target_magnification": 20,
        }


def test_the_encoder_that_imported_files_stated_names_the_export(tmp_path):
    with h5py.File(clam_file(tmp_path / "a.h5", random_features(0, 4, 1536)), "a") as file:
        file["features"].attrs["encoder"] = "uni_v2"
        file["coords"].attrs.update(patch_size=256, patch_size_level0=512)
    import_features([tmp_path / "a.h5"], tmp_path / "features", encoder="mine", mpp=0.5)
    export(tmp_path / "features", tmp_path / "out", to="stamp")
    with h5py.File(tmp_path / "out/uni2/a.h5") as file:
        assert (file.attrs["extractor"], file.attrs["tile_size_um"]) == ("uni2", 128)
        assert file["coords"][1].tolist() == [0, 112]


def test_an_export_says_what_it_had_to_leave_out(tmp_path, caplog):
    unscaled = feature_dataset(tmp_path, {"a": random_features(0)})
    assert export(unscaled, tmp_path / "trident", to="trident") == []
    assert "no `patch_size_level0`" in caplog.text
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(feats=random_features(0), coords=np.zeros((60, 2)))
        file.attrs.update(unit="um", tile_size=256.0)
    import_features([tmp_path / "a.h5"], tmp_path / "microns", encoder="x")
    assert export(tmp_path / "microns", tmp_path / "clam", to="clam") == []
    assert "no file in h5_files/" in caplog.text
    assert export(tmp_path / "microns", tmp_path / "stamp", to="stamp") == []
