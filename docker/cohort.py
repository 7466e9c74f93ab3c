"""Writes the checks' synthetic cohort, with one truncated slide: `python cohort.py FOLDER`."""

import sys
from pathlib import Path

from toolkit.slides.synthetic import draw_slide, write_slide

folder, rows = Path(sys.argv[1]), ["slide_id,case_id,label"]
for number in range(12):
    path = folder / "slides" / f"synthetic-{number}.tif"
    write_slide(path, draw_slide(672, number, lesion=bool(number % 2)), 0.5)
    rows.append(f"{path.stem},{number},{'lesion' if number % 2 else 'normal'}")
path.with_stem("damaged").write_bytes(path.read_bytes()[:20_000])
(folder / "labels.csv").write_text("\n".join(rows))
