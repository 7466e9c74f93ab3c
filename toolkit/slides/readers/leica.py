"""What the XML of a Leica SCN file says about its images."""

import math
from dataclasses import dataclass
from xml.etree import ElementTree


@dataclass(frozen=True)
class LeicaImage:
    """`pages` holds the levels of the first focal plane, largest first."""

    pages: list[int]
    mpp: tuple[float, float]
    objective: str
    brightfield: bool
    spans_slide: bool


def leica_images(xml: str) -> list[LeicaImage]:
    images = []
    for collection in ElementTree.fromstring(xml).iterfind("{*}collection"):
        for image in collection.iterfind("{*}image"):
            view, levels = image.find("{*}view"), image.findall("{*}pixels/{*}dimension")
            levels = [level for level in levels if level.get("z", "0") == "0"]
            if view is None or not levels:
                continue
            levels.sort(key=lambda level: -int(level.attrib["sizeX"]))
            sides = ("sizeX", "sizeY")
            x, y = (int(view.attrib[s]) / int(levels[0].attrib[s]) / 1000 for s in sides)
            images.append(
                LeicaImage(
                    [int(level.attrib["ifd"]) for level in levels],
                    (x, y),
                    image.findtext(".//{*}objective", ""),
                    image.findtext(".//{*}illuminationSource", "brightfield") == "brightfield",
                    all(view.get(side) == collection.get(side) for side in sides),
                )
            )
    return images


def suits_openslide(images: list[LeicaImage]) -> bool:
    """OpenSlide puts all scenes on one canvas, if they are alike and the macro spans it."""
    scenes = [image for image in images if image.brightfield and not image.spans_slide]
    macros = sum(image.brightfield and image.spans_slide for image in images)
    if macros > 1 or not scenes or (len(scenes) > 1 and not macros):
        return False
    return all(
        (scene.objective, len(scene.pages)) == (scenes[0].objective, len(scenes[0].pages))
        and math.isclose(scene.mpp[0], scenes[0].mpp[0], rel_tol=0.02)
        for scene in scenes
    )
