"""Datasets, packs and runs in a bucket: shards, kills, twins, and a server that stops."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import toolkit
from formats.dataset import Dataset
from formats.errors import Refused, StorageError
from formats.paths import map_at
from formats.verify import verify
from tests.object_store import KEY_ID, SECRET
from tests.support import TOOLKIT, checksums, feature_dataset, random_features


def upload(folder, target):
    files = [path for path in folder.rglob("[!.]*") if path.is_file()]
    map_at(target, lambda f: (target / f.relative_to(folder)).write_bytes(f.read_bytes()), files)
    return target


def same_dataset(one, other):
    manifests = [(folder / "manifest.parquet").read_bytes() for folder in (one, other)]
    return verify(one) == [] and checksums(one) == checksums(other) and len(set(manifests)) == 1


def writes_of(proxy, name):
    return [head for head in proxy.requests if head.startswith("PUT") and name in head.split()[1]]


def test_shards_that_share_only_a_bucket_match_one_local_process(tmp_path, bucket):
    features = feature_dataset(tmp_path, {f"s{n}": random_features(n, 9, 4) for n in range(340)})
    toolkit.cluster(features, tmp_path / "bags", k=2)
    source, bags = upload(features, bucket / "features"), bucket / "bags"
    toolkit.cluster(str(source), str(bags), k=2, shard="1/2")
    with pytest.raises(Refused, match="missing from shard 0/2"):
        Dataset(bags).require("bags")
    toolkit.cluster(str(source), str(bags), k=2, shard="0/2")
    assert len(list(bags.rglob("*"))) > 1000
    assert same_dataset(bags, tmp_path / "bags")


def test_a_doubled_shard_does_its_work_once(cohort, bucket, proxy):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: toolkit.cluster(cohort.features, bucket, k=4), range(2)))
    assert len(writes_of(proxy, "bag.safetensors")) == len(Dataset(bucket).records) == 24
    assert (verify(bucket), list((bucket / ".locks").rglob("*"))) == ([], [])


@pytest.mark.parametrize("replacing", [False, True])
def test_a_killed_step_resumes(tmp_path, bucket, proxy, replacing):
    def features(seed):
        return feature_dataset(
            tmp_path, {n: random_features(seed + ord(n), 20 + seed) for n in "abc"}
        )

    if replacing:
        toolkit.cluster(features(1), bucket)
        proxy.requests.clear()
    source = features(9)
    step = subprocess.Popen([*TOOLKIT, "cluster", source, "--out", str(bucket)])

    def kill_at_the_second_record(head):
        if len(writes_of(proxy, "/records/")) >= 2:
            step.kill()
            return False
        return True

    proxy.gate = kill_at_the_second_record
    assert step.wait() == -9
    proxy.gate = lambda head: True
    assert verify(bucket)
    assert toolkit.cluster(source, bucket).ok
    toolkit.cluster(source, tmp_path / "local")
    assert same_dataset(bucket, tmp_path / "local")


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_server_that_stops_breaks_off_the_step_and_fails_no_slide(
    cohort, tmp_path, bucket, proxy, monkeypatch, side
):
    source, out = cohort.features, bucket
    if side == "input":
        source, out = upload(cohort.features, bucket), tmp_path / "bags"
    proxy.requests.clear()
    proxy.gate = lambda head: sum(".safetensors" in head for head in proxy.requests) < 12
    command = [*TOOLKIT, "cluster", str(source), "--out", str(out)]
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "cannot be reached" in done.stderr) == (3, True)
    assert "Traceback" not in done.stderr
    with pytest.raises(StorageError):
        verify(bucket)
    proxy.gate = lambda head: True
    assert {record.status for record in Dataset(out).stored.values()} <= {"ok"}
    assert (toolkit.cluster(source, out).ok, verify(out)) == (True, [])


def test_a_study_runs_on_urls_alone(cohort, tmp_path, bucket, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upload(cohort.features, bucket / "features")
    (bucket / "labels.csv").write_bytes(cohort.labels.read_bytes())
    at, options = f"{bucket}/", {"folds": 2, "epochs": 1}
    toolkit.cluster(at + "features", at + "bags", k=4)
    toolkit.pack(at + "bags", at + "a.pack", labels=at + "labels.csv", site="a", key=tmp_path / "k")
    toolkit.merge(at + "a.pack", at + "merged")
    for _ in range(2):
        toolkit.train(at + "merged", at + "run", **options)
    toolkit.pack_run(at + "run", at + "model")
    table = toolkit.predict(at + "model", at + "features", at + "table.csv").table
    toolkit.write_report(at + "run", at + "report.html")
    assert all(verify(bucket / name) == [] for name in ("bags", "a.pack", "merged", "run", "model"))

    toolkit.train(at + "a.pack", tmp_path / "run", **options)
    assert toolkit.load_model(tmp_path / "run").predict(cohort.features).equals(table)
    assert len(pl.read_csv((bucket / "table.csv").read_bytes())) == 24

    assert toolkit.remove(at + "features", slide="s001") == {at + "features": ["s001"]}
    assert "toolkit remove s3://" in verify(bucket / "bags")[0]
    assert not [path for path in (bucket / "features").rglob("*") if "s001" in str(path)]
    stored = b"".join(map_at(bucket, lambda path: path.read_bytes(), bucket.rglob("*")))
    assert KEY_ID.encode() not in stored and SECRET.encode() not in stored
    assert not list(tmp_path.glob("s3*"))
