"""Writes the golden files of version 1.1: `python -m tests.formats.make_golden FOLDER`.

Those of a released version are never written again. All their data is synthetic.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import polars as pl

import toolkit
from formats.dataset import Dataset
from formats.manifest import rebuild
from formats.removal import remove_slides
from formats.slide_writer import SlideWriter
from tests.packs.keys import signers_file, ssh_key
from tests.support import bag_dataset, feature_dataset, random_features
from toolkit.workflows.recipes import write_recipe


def main(out):
    for table in out.glob("*.csv"):
        table.unlink()
    for name in ("run", "outdated", "merged"):
        shutil.rmtree(out / name, ignore_errors=True)
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        work = Path()
        slides = {f"s{i}": random_features(i, 20, 8) + 3 * (i % 2) for i in range(12)}
        labels = pl.DataFrame(
            {"slide_id": list(slides), "case_id": range(12), "grade": list("ab" * 6)}
        )
        options = {"labels": labels, "label_column": "grade", "site": "north", "key": work / "key"}
        toolkit.pack(bag_dataset(work, slides), out / "bags.pack", **options)
        toolkit.train(out / "bags.pack", out / "run", model="linear", folds=2, epochs=2)
        toolkit.predict(out / "run", out / "bags.pack", out / "run-output.csv")

        # A survival study, signed. The signing key is not kept.
        key = ssh_key(work / "ssh")
        signers_file(out / "signers", north=key)
        outcomes = labels.with_columns(
            days=pl.int_range(12) * 9 + 5, died=1, age=pl.int_range(12) % 5
        )
        columns = {"time_column": "days", "event_column": "died", "covariate": "age"}
        options = {"labels": outcomes, "site": "north", "key": work / "other", "sign": key}
        toolkit.pack(work / "bags", signed := out / "signed.pack", **options, **columns)
        training = {"task": "survival", "model": "linear", "folds": 2, "epochs": 2, "members": 2}
        toolkit.train(signed, work / "survival", covariate="age", **training)
        toolkit.pack(work / "survival", out / "model-signed.safetensors", site="north", sign=key)
        toolkit.predict(work / "survival", signed, out / "survival-output.csv")

        # Of two slides, one has been replaced, and clustering its new features has failed.
        features = feature_dataset(work / "two", {s: random_features(ord(s), 4, 8) for s in "ab"})
        toolkit.cluster(features, work / "outdated", k=2)
        shutil.copytree(work / "outdated", out / "outdated")
        writer = SlideWriter(out / "outdated", "b")
        writer.mark_outdated(writer.result(), "Its features are damaged.")
        rebuild(out / "outdated")

        write_recipe(out / "bags.pack", out / "recipe.json")
        toolkit.merge(out / "bags.pack", out / "merged")
        remove_slides(out / "merged", list(Dataset(out / "merged").records)[1:])
    for lock in out.glob("**/.lock"):
        lock.unlink()
    (out / "merged" / ".merge").rmdir()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
