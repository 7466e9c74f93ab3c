"""The manual's consortium, command by command, on synthetic slides with its packs in a bucket."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import polars as pl
import pytest

from formats.errors import Refused
from formats.verify import verify
from tests.packs.keys import needs
from tests.support import rows
from toolkit.cli.app import app
from toolkit.slides.synthetic import draw_slide, write_slide
from toolkit.workflows.sharing import merge, pack

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "consortium.md").read_text() + (DOCS / "sharing.md").read_text()
FOUNDERS = ["north", "south", "east"]


class Consortium:
    """Each member works in a folder of its own."""

    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch, self.seed = root, monkeypatch, 0

    def draw(self, folder, count):
        for number in range(count):
            self.seed += 1
            picture = draw_slide(896, self.seed, lesion=bool(number % 2))
            write_slide(self.root / folder / f"slide_{number}.tif", picture, 0.5)

    def admit(self, site):
        self.draw(f"{site}/slides", 4)
        lines = [f"slide_{n},P-{n},{('normal', 'lesion')[n % 2]}" for n in range(4)]
        (self.root / site / "labels.csv").write_text("\n".join(["slide_id,case_id,label", *lines]))

    def swap_keys(self):
        for site in self.root.iterdir():
            for path in (site / f"{site.name}.key.pub", site / f"{site.name}.signer"):
                for other in set(self.root.iterdir()) - {site}:
                    shutil.copy(path, other)

    def steps(self, heading, block=0):
        """Each comment that says whose turn it is, with the commands that follow it."""
        section = PAGE.partition(f" {heading}\n")[2]
        text = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[block]
        for turn in re.split(r"^# ", re.sub(r"(?<=\|)\n|\\\n", "", text), flags=re.MULTILINE)[1:]:
            who, *commands = turn.splitlines()
            yield who, commands

    def play(self, steps, hospitals=FOUNDERS, centre=True):
        for who, commands in steps:
            members = [who] if who in FOUNDERS else hospitals * ("each hospital" in who)
            for member in members + ["centre"] * (centre and "the centre" in who):
                self.run(member, *commands)

    def run(self, member, *commands):
        self.monkeypatch.chdir(self.root / member)
        self.monkeypatch.setenv("SITE", member)
        for command in commands:
            if not command.startswith("toolkit "):
                # With no terminal, ssh-keygen takes the two empty lines for no passphrase.
                shell = ["bash", "-o", "pipefail", "-c", command]
                subprocess.run(shell, input=b"\n\n", check=True, start_new_session=True)
                continue
            arguments = shlex.split(os.path.expandvars(command), comments=True)[1:]
            assert app(arguments, standalone_mode=False) == ("# exits with 1" in command), command


@needs("ssh-keygen", "age")
def test_the_consortium_of_the_manual(bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STUDY", str(bucket))
    monkeypatch.setenv("TOOLKIT_EMBED_ENCODER", "resnet18")  # these two only save time
    monkeypatch.setenv("TOOLKIT_TRAIN_PROTOMIXER_FOLDS", "2")
    monkeypatch.delenv("SSH_ASKPASS", raising=False)
    monkeypatch.setattr("toolkit.cli.app.configure_logging", lambda style: None)
    study, centre, north = (
        Consortium(tmp_path, monkeypatch),
        tmp_path / "centre",
        tmp_path / "north",
    )
    study.draw("centre/pilot", 1)
    for site in FOUNDERS:
        study.admit(site)
    study.play(study.steps("Keys"))
    study.swap_keys()
    study.play(study.steps("Keys", 1))
    study.play(study.steps("Sending, and training"))
    assert len(rows(centre / "all")) == 12
    assert "Encrypted with age. Signed with the key SHA256:" in capsys.readouterr().out
    recorded = json.loads((centre / "run-1/metrics.json").read_text())["packs"]
    assert [(each["signer"], each["slides"]) for each in recorded] == [
        (site, 4) for site in sorted(FOUNDERS)
    ]

    study.admit("west")
    study.play(study.steps("Keys"), ["west"], centre=False)
    study.swap_keys()
    for steps in (study.steps("Keys", 1), study.steps("Sending, and training")):
        study.play(steps, ["west"], centre=False)
    with pytest.raises(Refused, match="does not list for the site west"):
        study.run("centre", next(study.steps("A hospital joins"))[1][-1])
    study.play(study.steps("A hospital joins"))
    before = set(rows(centre / "all"))
    assert len(before) == 16

    lookup = pl.read_csv(north / "north.pack.lookup.csv").filter(case_id="P-3")
    withdrawn = f"north/{lookup['packed_slide_id'].item()}"
    at_north, at_the_centre = study.steps("A patient withdraws")
    study.play([at_north])
    with pytest.raises(Refused, match="has changed since it was merged"):
        study.run("centre", "toolkit train protomixer all --out too-early")
    study.play([at_the_centre])
    assert before - set(rows(centre / "all")) == {withdrawn}
    assert (
        f"learnt from 1 slides that are no longer in all: {withdrawn}." in capsys.readouterr().out
    )
    assert not any(withdrawn.removeprefix("north/") in p.name for p in centre.rglob("*"))

    study.draw("north/new-slides", 2)
    at_the_centre, at_north = study.steps("The model comes back")
    study.play([at_the_centre])
    shutil.copy(centre / "for-north.csv", north)
    study.play([at_north])
    assert pl.read_csv(north / "new.csv")["predicted"].to_list() == ["normal", "lesion"]
    held_out = pl.read_csv(north / "held-out.csv").select("slide_id", "case_id", "label")
    assert held_out.sort("slide_id").equals(pl.read_csv(north / "labels.csv").head(3))

    for path in bucket.iterdir():
        assert path.name == "recipe.json" or path.read_bytes().startswith(b"age-encryption.org")
    (centre / "north.pack").write_bytes((bucket / "north.pack").read_bytes())
    study.play(study.steps("Sealed packs"))


def test_bags_in_a_bucket_are_packed_with_a_key_that_is_not(cohort, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    merge(cohort.bags, bucket / "bags")
    lookup = pack(bucket / "bags", bucket / "sent", labels=cohort.labels, site="north")
    assert lookup.is_relative_to(tmp_path)
    assert {path.name for path in bucket.iterdir()} == {"bags", "sent"}
    key = lookup.with_name("protobag.key")
    pack(cohort.bags, tmp_path / "local", labels=cohort.labels, site="north", key=key)
    assert (bucket / "sent").read_bytes() == (tmp_path / "local").read_bytes()
    with pytest.raises(Refused, match="is in a bucket"):
        pack(cohort.bags, tmp_path / "local", key=bucket / "key")

    merge(bucket / "sent", bucket / "all")
    pack(bucket / "bags", bucket / "sent", labels=cohort.table.head(20), site="north")
    assert "has changed since it was merged" in verify(bucket / "all")[0]
    assert len(merge(bucket / "sent", bucket / "all").records) == 19
    assert verify(bucket / "all") == []
