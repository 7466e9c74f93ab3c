"""What leaves a site, what comes back to it, and what a model learnt from."""

import logging
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from msgspec import json

from formats import envelope
from formats.envelope import Envelope, Outgoing, Seal
from formats.errors import Refused
from formats.pack import Pack
from formats.removal import remove_slides
from toolkit.workflows.inspection import DISCLOSURE, inspect, verify
from toolkit.workflows.sharing import identify, merge, pack
from toolkit.workflows.train import train

GOLDEN = Path(__file__).parents[1] / "formats" / "golden"


@pytest.fixture(scope="module")
def study(cohort, other, tmp_path_factory):
    """Two sites, whose keys and look-up tables share a folder, and a run on their packs."""
    folder = tmp_path_factory.mktemp("study")
    for site, own in (("north", cohort), ("south", other)):
        pack(own.bags, folder / site, labels=own.labels, site=site, key=folder / f"{site}.key")
    train([folder / "north", folder / "south"], folder / "run", model="linear", folds=2, epochs=1)
    return folder


def test_a_site_gets_its_own_rows_under_its_own_ids(study, cohort, tmp_path):
    predictions, out = study / "run/predictions.csv", tmp_path / "own.csv"
    own = identify(predictions, out, key=study / "north.key")
    columns = ["slide_id", "case_id", "label"]
    assert own.select(columns).sort("slide_id").equals(cohort.table.select(columns)[1:])
    theirs = pl.read_csv(predictions, infer_schema=False).filter(site="north")
    assert pl.read_csv(out, infer_schema=False)["p_a"].equals(theirs["p_a"])
    assert out.stat().st_mode & 0o777 == 0o600

    patients = theirs.select(pl.col("case_id").str.strip_prefix("north/"), "label").unique()
    patients.write_csv(tmp_path / "patients.csv")
    found = identify(tmp_path / "patients.csv", tmp_path / "p.csv", key=study / "north.key")
    assert sorted(found.rows()) == sorted(cohort.table.select("case_id", "label").unique().rows())

    for table, key, target, cause in (
        (tmp_path / "patients.csv", study / "south.key", tmp_path / "x", "No case_id in"),
        (predictions, tmp_path / "absent.key", out, "does not exist"),
        (predictions, study / "north.key", cohort.labels, "exists and is not"),
        (predictions, study / "north.key", predictions, "the table itself"),
        (study / "north", study / "north.key", out, "is not a CSV table"),
    ):
        with pytest.raises(Refused, match=cause):
            identify(table, target, key=key)


def test_verify_tells_whom_a_model_should_not_have_learnt_from(study, cohort, other, tmp_path):
    run, packs = study / "run", [study / "north", study / "south"]
    pack(run, model := tmp_path / "model")
    for data in (packs, [cohort.bags, other.bags], [cohort.features, other.features]):
        assert verify(run, against=data) == verify(model, against=data) == []

    key = shutil.copy(study / "north.key", tmp_path)
    fewer = cohort.table.filter(pl.col("case_id") != "p3")
    lookup = pack(cohort.bags, tmp_path / "north", labels=fewer, site="north", key=key)
    merge([tmp_path / "north", packs[1]], today := tmp_path / "today")
    gone = Pack(packs[0]).records.keys() - set(pl.read_csv(lookup)["packed_slide_id"])
    finding, _ = verify(run, against=today)
    assert finding.endswith(", ".join(f"north/{name}" for name in sorted(gone)) + ".")
    assert "learnt from 2 slides that are not in" in verify(model, against=today)[0]


def test_a_withdrawal_from_the_bags_or_the_table_is_found(run, cohort, tmp_path):
    assert (
        "1 slides that are no longer in"
        in verify(run, against=cohort.bags, labels=cohort.table.head(23))[0]
    )
    remove_slides(bags := shutil.copytree(cohort.bags, tmp_path / "bags"), ["s007"])
    assert verify(run, against=bags)[0].endswith(": s007.")


def test_a_run_of_version_1_0_is_checked_too(cohort):
    run, data = GOLDEN / "v1-run/run", GOLDEN / "v1/model-input.pack"
    labels = pl.read_csv(GOLDEN / "v1-run/labels.csv")
    assert verify(run / "model.safetensors", against=data) == []
    assert " 1 slides" in verify(run / "model.safetensors", against=data, labels=labels[1:])[0]
    with pytest.raises(Refused, match="made in another way"):
        verify(run, against=cohort.bags)


def test_inspect_says_what_leaves(study, cohort, tmp_path):
    told = inspect(study / "north")[DISCLOSURE]
    assert told["Protection"].startswith("NOT encrypted")
    assert told["Patient ids"].startswith("12. Pseudonyms")
    assert told["Labels"] == "For 23 slides: a (11), b (12)."
    assert told["Each slide's own site"] == told["Single tiles"] == "None."
    assert told["Anything else"].startswith("Nothing")

    options = {"keep_ids": True, "keep_sites": True, "key": tmp_path / "key"}
    pack(cohort.bags, sent := tmp_path / "sent", labels=cohort.labels, **options)
    told = inspect(sent)[DISCLOSURE]
    assert told["Slide ids"].startswith("23. REAL ids, such as s001")
    assert "h0 (7), h1 (8), h2 (8)" in told["Each slide's own site"]

    tensors = Envelope(sent, "pack").tensors
    index = json.decode(tensors["index"].tobytes())
    index["slides"][5]["born"] = "1950"
    tensors |= {"index": np.frombuffer(json.encode(index), np.uint8), "coords": np.zeros(2)}
    envelope.write(sent, "pack", {n: Outgoing.of(a) for n, a in tensors.items()}, Seal())
    assert inspect(sent)[DISCLOSURE]["Anything else"].endswith("unseen: born, coords.")

    pack(study / "run", tmp_path / "model")
    told = inspect(tmp_path / "model")[DISCLOSURE]
    assert "each of 46 slides" in told["Training slides"]
    assert told["Patient ids"] == "None."
    assert "HASHES of 24" in inspect(study / "run/model.safetensors")[DISCLOSURE]["Patient ids"]


def test_only_the_columns_asked_for_leave_and_they_last(cohort, tmp_path, caplog):
    table = cohort.table.with_columns(
        days=pl.int_range(24) // 2 * 30 + 7, died=pl.lit(1), age=pl.lit(61), postcode=pl.lit("Z9")
    )
    asked = {"time_column": "days", "event_column": "died", "covariate": ["age"]}
    with caplog.at_level(logging.INFO):
        pack(cohort.bags, tmp_path / "a", labels=table, key=tmp_path / "key", site="n", **asked)
    assert (
        "has its pseudonym, its patient's pseudonym, the covariate column 'age', the event column "
        "'died', the follow-up time column 'days', its tile count and its bag, and nothing else"
    ) in caplog.text
    assert b"postcode" not in (tmp_path / "a").read_bytes()
    told = inspect(tmp_path / "a")[DISCLOSURE]
    assert told["Covariate column 'age'"].startswith("For 23 slides: 61")

    merge(tmp_path / "a", tmp_path / "merged")
    pack(tmp_path / "merged", tmp_path / "b")
    first, second = (
        {entry.sha256: entry.values for entry in Pack(tmp_path / name).index.slides}
        for name in "ab"
    )
    assert first == second
    assert inspect(tmp_path / "merged")["columns"]["time:days"] == 23
