"""Synthetic images whose class is their colour."""

import itertools

import numpy as np
from PIL import Image

COLOURS = {"blue": (60, 60, 200), "green": (60, 200, 60), "red": (200, 60, 60)}


def picture(colour, seed, shape=(20, 20)):
    noise = np.random.default_rng(seed).integers(-40, 40, (*shape, 3))
    return (noise + COLOURS[colour]).astype(np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def class_folders(folder, counts):
    seeds = itertools.count()
    for (split, count), colour in itertools.product(counts.items(), COLOURS):
        for seed in itertools.islice(seeds, count):
            save(folder / split / colour / f"{colour}{seed}.png", picture(colour, seed))
    return folder


def box(name, left, right, *holes):
    """An annotation as QuPath exports it."""
    rings = [[[a, 0], [b, 0], [b, 2000], [a, 2000], [a, 0]] for a, b in ((left, right), *holes)]
    properties = {"objectType": "annotation", "classification": name and {"name": name}}
    geometry = {"type": "Polygon", "coordinates": rings}
    return {"type": "Feature", "geometry": geometry, "properties": properties}
