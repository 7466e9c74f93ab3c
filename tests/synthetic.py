"""Synthetic cohorts: Gaussian tiles, shifted along one feature for each class."""

import numpy as np
import polars as pl
import torch

from toolkit.cohort.sources import Sources
from toolkit.interop.importing import import_features
from toolkit.models.mil.heads import settings_for
from toolkit.workflows.cluster import cluster
from toolkit.workflows.train import train

DIM = 16


class Synthetic:
    """Two slides a patient, three sites, two classes. The first slide has only 3 tiles."""

    def __init__(self, folder, *, patients=12, seed=0, prefix="", tiles=30, lesion=None, shift=3):
        rng, rows = np.random.default_rng(seed), []
        (folder / "pt").mkdir(parents=True)
        for number in range(2 * patients):
            patient = number // 2
            features = rng.normal(size=(tiles if number else 3, DIM))
            if lesion is None:
                features[:, patient % 2] += shift
            else:
                features += rng.normal(size=DIM) * 0.5
                features[: lesion * (patient % 2), 0] += shift
            name = f"{prefix}s{number:03}"
            torch.save(torch.tensor(features).float(), folder / "pt" / f"{name}.pt")
            rows.append((name, f"{prefix}p{patient}", "ab"[patient % 2], f"h{patient % 3}"))
        self.table = pl.DataFrame(rows, ["slide_id", "case_id", "label", "site"], orient="row")
        self.folder, self.features, self.bags = folder, folder / "features", folder / "bags"
        self.labels = folder / "labels.csv"
        self.table.write_csv(self.labels)
        import_features([folder / "pt"], self.features, encoder="noise", mpp=0.5, size=224)
        cluster(self.features, self.bags, k=4)

    def train(self, out, *, on=None, table=None, model="protomixer", sources=None, **options):
        labels = self.labels
        if table is not None:
            table.write_csv(labels := out.with_name(f"{out.name}.csv"))
        options.setdefault("settings", settings_for(model, epochs=4, members=2, learning_rate=0.01))
        given = Sources(inputs=[on or self.bags], labels=labels, **sources or {})
        return train(given, out, **options)
