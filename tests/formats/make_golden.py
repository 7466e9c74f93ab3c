"""Writes the golden files of version 1.1: `python -m tests.formats.make_golden FOLDER`.

Those of a released version are never written again. All their data is synthetic.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import polars as pl

import toolkit
from tests.support import bag_dataset, clam_file, random_features


def main(out):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        slides = {f"s{i}": random_features(i, 20, 8) + 3 * (i % 2) for i in range(12)}
        labels = pl.DataFrame(
            {"slide_id": list(slides), "case_id": range(12), "grade": list("ab" * 6)}
        )
        options = {"labels": labels, "label_column": "grade", "site": "north", "key": work / "key"}
        toolkit.pack(bag_dataset(work, slides), out / "bags.pack", **options)
        toolkit.train(out / "bags.pack", out / "run", model="linear", folds=2, epochs=2)
        toolkit.predict(out / "run", out / "bags.pack", out / "run-output.csv")

        # Of two slides, one has been replaced by a damaged file.
        for slide in "ab":
            clam_file(work / "two" / f"{slide}.h5", random_features(ord(slide), 4, 8))
        toolkit.import_features(work / "two", work / "features2", encoder="synthetic")
        toolkit.cluster(work / "features2", work / "outdated", k=2)
        (work / "two" / "b.h5").write_text("damaged")
        toolkit.import_features(work / "two", work / "features2", encoder="synthetic")
        toolkit.cluster(work / "features2", work / "outdated", k=2)
        shutil.copytree(work / "outdated", out / "outdated")
    for lock in out.glob("*/.lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
