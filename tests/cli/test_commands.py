import json
import os
import subprocess
import sys

from tests.support import bag_dataset, flip_byte, random_features, rows, slide, toolkit


def imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "toolkit", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_and_cluster_do_without_torch(tmp_path):
    assert not {"torch", "numpy", "polars"} & imported_modules("--help")
    bag_dataset(tmp_path, {"a": random_features(0)})
    modules = imported_modules("cluster", tmp_path / "features", "--out", tmp_path / "more")
    assert "faiss" in modules
    assert "torch" not in modules


def test_exit_statuses(tmp_path):
    slide(tmp_path / "in" / "a.tif")
    (tmp_path / "in" / "b.svs").touch()
    call = "tile", tmp_path / "in", "--out", tmp_path / "out"
    done = toolkit(*call)
    assert (done.returncode, done.stdout) == (1, "")
    assert toolkit(*call, "--max-failed", 1, "--magnification", 20).returncode == 0
    for refused in (["--size", 256], ["--mpp", -1], ["--shard", "2/2"], ["--no-such-option"]):
        done = toolkit(*call, *refused)
        assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert toolkit("cluster", tmp_path / "out", "--out", tmp_path / "bags").returncode == 2
    about = json.loads(toolkit("inspect", tmp_path / "out", "--json").stdout)
    assert (about["kind"], about["ok"], list(about["failures"])) == ("tiles", 1, ["b"])
    assert toolkit("verify", tmp_path / "out").returncode == 0
    flip_byte(next(tmp_path.rglob("*.tar")), 9000)
    assert toolkit("verify", tmp_path / "out").returncode == 1
    assert toolkit("verify", tmp_path / "nowhere").returncode == 2


def test_options_from_the_environment_and_json_logs(tmp_path):
    slide(tmp_path / "in" / "a.tif")
    (tmp_path / "in" / "b.svs").touch()
    given = {"LOG_FORMAT": "json", "TILE_MAX_TILES": "3", "TILE_OUT": str(tmp_path / "out")}
    environment = os.environ | {f"TOOLKIT_{name}": value for name, value in given.items()}
    lines = map(json.loads, toolkit("tile", tmp_path / "in", env=environment).stderr.splitlines())
    assert [line["slide_id"] for line in lines if line["level"] == "warning"] == ["b"]
    assert rows(tmp_path / "out")["a"]["n_tiles"] == 3


def test_doctor_names_a_fault_and_its_remedy(tmp_path):
    (tmp_path / "file").touch()
    done = toolkit("doctor", "--out", tmp_path / "file" / "out")
    levels = {line.split()[1]: line.split()[0] for line in done.stdout.splitlines()}
    assert levels.keys() >= {"tifffile", "openslide", "cucim", "CPU", "GPU", "weights"}
    assert [name for name, level in levels.items() if level == "fault"] == ["output"]
    assert (done.returncode, "--out" in done.stdout) == (1, True)
