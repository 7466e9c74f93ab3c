"""Writes the golden files: `python -m tests.formats.make_golden FOLDER`.

Those of a released version are never written again. All their data is synthetic.
"""

import sys
import tempfile
from pathlib import Path

from formats.recipe import Tiling
from tests.movl.pictures import class_folders, picture, save
from tests.support import bag_dataset, random_features, slide
from toolkit import ImageSource, MovlSettings, train_movl
from toolkit.cohort.study import Sources
from toolkit.embedding.step import embed
from toolkit.models.runs import pack_run
from toolkit.packs.packing import pack
from toolkit.prototypes.step import cluster
from toolkit.tiling.step import tile
from toolkit.workflows.predict import predict
from toolkit.workflows.train import train


def main(out):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        path = slide(work / "00.1.tif", side=256)
        tile([path], out / "tiles", tiling=Tiling(size=32, max_tiles=7))
        embed([out / "tiles"], out / "features", encoder="resnet18", precision="fp32")
        cluster(out / "features", out / "bags", k=2)
        (labels := work / "labels.csv").write_text("slide_id,case_id,label\n00.1,7,tumour\n")
        pack(out / "bags", out / "bags.pack", labels=labels, site="north", key=work / "key")

        slides = {f"s{i}": random_features(i, 20, 8) + 3 * (i % 2) for i in range(20)}
        bags = bag_dataset(work, slides)
        lines = [f"s{i},{i},{'ab'[i % 2]}" for i in range(20)]
        labels.write_text("\n".join(["slide_id,case_id,label", *lines]))
        train(Sources(inputs=[bags], labels=labels), work / "run")
        pack_run(work / "run", out / "model.safetensors")
        pack(bags, out / "model-input.pack", key=work / "key", keep_ids=True, min_tiles=1)
        predict(out / "model.safetensors", [out / "model-input.pack"], out / "model-output.csv")

        images = ImageSource(images=class_folders(work / "images", {"train": 4, "test": 1}))
        small = MovlSettings(epochs=2, prompt="patch", prompt_size=8, precision="fp32")
        train_movl(images, work / "movl", settings=small)
        pack_run(work / "movl", out / "movl.safetensors")
        save(out / "movl-input.png", picture("red", seed=99))
        predict(out / "movl.safetensors", [out / "movl-input.png"], out / "movl-output.csv")
    for lock in out.glob("*/.lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
