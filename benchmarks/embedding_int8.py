"""What int8 costs in accuracy, with real weights and on stains that it was not tuned on.

python -m benchmarks.embedding_int8 errors ENCODER...   against fp32, on tiles outside the sample
python -m benchmarks.embedding_int8 probe ENCODER       a linear probe on PatchCamelyon
python -m benchmarks.embedding_int8 lesions [SEED...]   the small-lesion benchmark
"""

import sys

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import toolkit
from benchmarks import small_lesions
from benchmarks.common import data_folder, fresh
from formats.dataset import Dataset
from toolkit.embedding.engine import Engine
from toolkit.embedding.registry import load_encoder

HELD_OUT, PATCHES = 32, 500  # a ViT is slow, so it gets PATCHES of a class in a split
# These slides are small, so their tiles overlap. Tuning used the two SVS files.
SLIDES = {
    "Ki67": ("OS-2-ndpi.ome.tif", {"mpp": 0.25, "overlap": 56}),
    "breast H&E": ("CropBreastSlide.tiff", {"slide_mpp": 0.5, "overlap": 56}),
}


def tiles_of(file, options):
    toolkit.tile(data_folder() / "slides" / file, out := fresh("int8-tiles"), **options)
    (record,) = (dataset := Dataset(out)).records.values()
    images = [image for part in dataset.tiles(record) for image in part.images]
    return [images[at] for at in np.random.default_rng(0).permutation(len(images))]


def embedded(engine, images, route=None):
    return next(engine.embed([(images, None)], route=route))[0]


def describe(found, exact):
    lengths = np.linalg.norm(exact, axis=1)
    tiles = np.linalg.norm(found - exact, axis=1) / lengths
    mean = np.linalg.norm((found - exact).mean(0)) / np.linalg.norm(exact.mean(0))
    cosine = ((found * exact).sum(1) / lengths / np.linalg.norm(found, axis=1)).min()
    return f"tile {tiles.mean():.2%}, mean {mean:.2%}, least cosine {cosine:.4f}"


def errors(*names):
    slides = {stain: tiles_of(*source) for stain, source in SLIDES.items()}
    for name in names:
        encoder, exact = load_encoder(name), {}
        for precision in ("int8", "auto"):
            with Engine(encoder, size=224, device="cpu", precision=precision) as engine:
                for stain, images in slides.items():
                    held_out, sample = images[:HELD_OUT], images[HELD_OUT:][: engine.sample_size]
                    if stain not in exact:  # without a sample, the route is fp32
                        exact[stain] = embedded(engine, held_out, engine.route_for([]))
                    route = engine.route_for(sample)
                    found = describe(embedded(engine, held_out, route), exact[stain])
                    print(f"{name}, {stain}, {route.precision}: {found} {route.errors}", flush=True)


def probe(name):
    """Each split is one slide, whose sample holds no tumour."""
    count = None if name == "resnet50-trunc" else PATCHES
    features = {p: small_lesions.patch_features(name, p, count) for p in ("auto", "int8")}

    def split(precision, part):
        normal, tumour = (features[precision][f"{part}_{kind}"] for kind in ("normal", "tumour"))
        return np.concatenate([normal, tumour]), np.repeat([0, 1], [len(normal), len(tumour)])

    for trained in features:
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
        model.fit(*split(trained, "train"))
        for tested in features:
            rows, labels = split(tested, "test")
            auroc = roc_auc_score(labels, model.decision_function(rows))
            scores = f"AUROC {auroc:.4f}, accuracy {model.score(rows, labels):.4f}"
            print(f"{name}, trained on {trained}, tested on {tested}: {scores}", flush=True)


def lesions(*seeds):
    """Guided ProtoMixer, trained in one precision, scores the same test bags in each."""
    print("| Seed | Trained in | AUROC in auto | int8 | fp32 |")
    for seed in map(int, seeds or [1, 2, 3]):
        for precision in ("auto", "int8"):
            model, aurocs = toolkit.load_model(small_lesions.trained("guided", seed, precision)), []
            for tested in ("auto", "int8", "fp32"):
                bags = small_lesions.cohort(seed, tested) / "test"
                scores = model.predict(bags).sort("slide_id")["p_tumour"]
                aurocs.append(f"{roc_auc_score(np.arange(len(scores)) % 2, scores):.4f}")
            print(f"| {seed} | {precision} | {' | '.join(aurocs)} |", flush=True)


if __name__ == "__main__":
    {part.__name__: part for part in (errors, probe, lesions)}[sys.argv[1]](*sys.argv[2:])
