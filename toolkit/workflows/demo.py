"""The `demo` command."""

import logging

from formats.errors import SlideError
from formats.files import refuse_foreign, write_bytes
from toolkit.paths import StrPath, as_path
from toolkit.slides.synthetic import draw_slide, write_slide
from toolkit.workflows.cluster import cluster
from toolkit.workflows.embed import embed
from toolkit.workflows.predict import predict
from toolkit.workflows.report import write_report
from toolkit.workflows.tile import tile
from toolkit.workflows.train import train

log = logging.getLogger(__name__)

PATIENTS, NEW_SLIDES, SIDE = 24, 4, 1344


def demo(out: StrPath) -> None:
    """Draw a synthetic cohort, train on it, and classify slides that the model has not seen."""
    out = as_path(out)
    refuse_foreign(out / "labels.csv", "\nsynthetic-00-", "table of the demo")
    log.info(f"demo: drawing {PATIENTS + NEW_SLIDES} synthetic slides in {out}")
    rows = ["slide_id,case_id,label,site,age,months,died"]
    for number in range(PATIENTS + NEW_SLIDES):
        label, new = ("normal", "lesion")[number % 2], number >= PATIENTS
        name = f"synthetic-{number:02}-{label}"
        if not (path := out / ("new-slides" if new else "slides") / f"{name}.tif").exists():
            write_slide(path, draw_slide(SIDE, number, lesion=label == "lesion"), 0.5)
        if not new:
            months, died = 6 + number * 7 % 30 + 25 * (label == "normal"), int(number % 5 > 0)
            about = f"patient-{number:02},{label},synthetic-{'AB'[number // 2 % 2]}"
            rows.append(f"{name},{about},{50 + number * 11 % 29},{months},{died}")
    write_bytes(out / "labels.csv", "\n".join([*rows, ""]).encode())

    summaries = [
        tile([out / "slides"], out / "tiles"),
        embed([out / "tiles"], out / "features"),
        cluster(out / "features", out / "bags"),
    ]
    if failures := [record for summary in summaries for record in summary.failures]:
        raise SlideError(f"The demo failed: {failures[0].message} Run `toolkit doctor`.")
    metrics = train(out / "bags", out / "run", labels=out / "labels.csv")
    predictions = predict(
        out / "run",
        [out / "new-slides"],
        out / "predictions.csv",
        heatmaps=out / "heatmaps",
        heatmap_class="lesion",
    )
    write_report(
        [out / "bags"], out / "bags.html", labels=out / "labels.csv", tissue=[out / "tiles"]
    )
    write_report([out / "run"], out / "report.html")
    print(f"Cross-validated AUROC on the synthetic cohort: {metrics['auroc']['mean']:.2f}")
    for row in predictions.table.iter_rows(named=True):
        print(f"  {row['slide_id']}: {row['predicted']} (p_lesion {row['p_lesion']:.2f})")
    print(f"Open {out / 'report.html'} and {out / 'heatmaps' / 'index.html'}.")
