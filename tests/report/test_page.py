import base64
import re
from html import unescape
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

import toolkit
from tests.support import bag_dataset, random_features, slide

MARKUP = "<img src=x onerror=alert(1)>"
CLASSES = ("=1+1", "<b>bold & brave")


def opened(browser, page):
    """The page as headless Chromium builds it, and the number of colours in its screenshot."""
    browser.open(page, (1400, 1200))
    colours = np.unique(browser.screenshot() @ [1 << 16, 1 << 8, 1])
    return browser.run("document.documentElement.outerHTML"), len(colours)


def test_a_tile_report_puts_failures_and_outliers_first(browser, tmp_path):
    for name in "abc":
        slide(tmp_path / "in" / f"{name}.tif")
    slide(tmp_path / "in" / "small.tif", side=448)
    (tmp_path / "in" / f"{MARKUP}.svs").touch()
    toolkit.tile([tmp_path / "in"], tmp_path / "tiles")
    toolkit.write_report([tmp_path / "tiles"], page := tmp_path / "report.html")
    text = page.read_text()
    assert text.index("pictures of tissue") < text.index("<h1>")
    assert not re.search(r'(src|href)="(?!data:)|<script', text)
    dom, colours = opened(browser, page)
    assert [unescape(t) for t in re.findall("<b>(.*?)</b>", dom)] == [
        MARKUP,
        "small",
        "a",
        "b",
        "c",
    ]
    assert len(re.findall(r'<img loading="lazy"', dom)) == 4
    assert "<img src" not in dom
    assert "Unusual tile count" in dom
    assert colours > 2000


@pytest.mark.parametrize("source", ["tiles", "in", None])
def test_a_bag_report_shows_tiles_where_they_are_at_hand(tmp_path, source):
    slide(tmp_path / "in" / "a.tif")
    toolkit.tile([tmp_path / "in"], tmp_path / "tiles", tiling=toolkit.Tiling(max_tiles=3))
    toolkit.embed([tmp_path / "tiles"], tmp_path / "features", encoder="resnet18")
    toolkit.cluster(tmp_path / "features", tmp_path / "bags", k=2)
    tissue = [tmp_path / source] if source else []
    toolkit.write_report([tmp_path / "bags"], page := tmp_path / "report.html", tissue=tissue)
    assert page.read_text().count('alt="tile"') == (3 if source else 0)
    assert page.read_text().count('alt="a"') == 1


def test_runs_side_by_side_keep_labels_as_text(browser, tmp_path):
    names = [f"@{i}" for i in range(24)]
    bags = bag_dataset(tmp_path, {n: random_features(i) + i % 2 / 2 for i, n in enumerate(names)})
    table = {"slide_id": names, "case_id": names, "label": CLASSES * 12, "site": list("nnss" * 6)}
    pl.DataFrame(table).write_csv(labels := tmp_path / "labels.csv")
    sources, runs = toolkit.Sources(inputs=[bags], labels=labels), []
    for model in ("linear", "protomixer"):
        runs.append(tmp_path / model)
        settings = toolkit.settings_for(model, epochs=3)
        metrics = toolkit.train(
            sources, runs[-1], settings=settings, protocol=toolkit.Protocol(folds=2)
        )
    toolkit.write_report(runs, page := tmp_path / "report.html")
    dom, _ = opened(browser, page)
    cells = [unescape(cell) for cell in re.findall("<td[^>]*>(.*?)</td>", dom)]
    assert {*CLASSES, f"{metrics['auroc']['mean']:.3f}"} <= set(cells)
    assert set(names) & set(cells)
    assert "<b>" not in dom
    assert dom.count("<figcaption>ROC, folds pooled: ") == 1
    for part in ("Side by side", "ROC", "Confusion", "Calibration", "Learning curve", "Sites"):
        assert part in dom
    files = re.findall(r'<a download="([^"]+)" href="data:image/svg\+xml;base64,([^"]+)"', dom)
    assert len(files) == dom.count('<figure class="chart"')
    name, svg = unescape(files[0][0]), ElementTree.fromstring(base64.b64decode(files[0][1]))
    texts = {text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")}
    assert {name.removesuffix(".svg"), "linear", "protomixer", "true positive rate"} <= texts

    toolkit.write_report([bags], page, labels=labels)
    paths = re.findall(r'<path d="([^"]+)" fill="#', page.read_text())
    assert sum(np.char.count(paths, "M") > 3) == 4  # two classes, two sites
    assert sum(n for n in np.char.count(paths, "M") if n > 3) == 2 * 24 * 4
