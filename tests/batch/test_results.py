"""One rule for results, as a state machine: nothing finished is lost, and nothing stale passes.

Input files go through two steps of the real runner. Each writes its input's text to two files,
so that a result shows which version it was made from, and whether it is a mix of two.
"""

import contextlib
import os
import shutil
import tempfile
import threading
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from formats.dataset import Dataset, is_dataset, slide_folder
from formats.errors import Refused, SlideError
from formats.recipe import Embedding, Recipe
from formats.records import Record, slide_key
from formats.removal import remove_slides
from formats.writer import DatasetWriter
from toolkit.batch import runner
from toolkit.batch.job import Job, Outcome, dataset_jobs, file_signature
from toolkit.batch.runner import run_batch
from toolkit.batch.sharding import Shard

FILES = ("one.txt", "two.txt")
SECOND = Recipe(
    embedding=Embedding(
        encoder="", architecture="", weights="", preprocessing="", pooling="", dim=1
    )
)
names = st.sampled_from("abc")
shards = st.sampled_from([Shard(0, 1), Shard(0, 1), Shard(0, 2), Shard(1, 2)])
kills = st.none() | st.integers(0, 12)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(renames, *, announced_first=True):
    """Once all slides are announced, the process dies at a rename, and changes nothing more."""
    left, announce, replace, others = (
        [None],
        runner.prepare_outputs,
        Path.replace,
        threading.enumerate(),
    )

    left[0] = None if announced_first else renames

    def announced(*arguments):
        result = announce(*arguments)
        left[0] = renames
        return result

    def counted(path, target):
        if left[0] is not None:
            left[0] -= 1
        return unless_dead(replace)(path, target)

    def unless_dead(function):
        def guarded(*arguments, **options):
            if left[0] is not None and left[0] < 0:
                raise Killed
            return function(*arguments, **options)

        return guarded

    with (
        mock.patch.object(runner, "prepare_outputs", announced),
        mock.patch.object(Path, "replace", counted),
        mock.patch.object(os, "unlink", unless_dead(os.unlink)),
        mock.patch.object(os, "fsync", lambda file: None),
        contextlib.suppress(Killed),
    ):
        try:
            yield
        finally:
            for thread in set(threading.enumerate()) - set(others):
                if thread.name.startswith("ThreadPool"):
                    thread.join()


def write_both(text, task):
    for name in FILES:
        task.writers[0].write(name, text.encode())
        if "damaged" in text:
            raise SlideError("It is damaged.")
    return Outcome(1)


def text_of(dataset, record):
    (text,) = {dataset.checked(record, file).read_text() for file in record.files}
    assert len(record.files) == len(FILES)
    return text


def usable(folder):
    """What a later step would take from a dataset, or None if it would refuse it."""
    try:
        dataset = Dataset(folder).require("tiles", "features")
    except Refused:
        return None
    return {n: text_of(dataset, r) for n, r in dataset.records.items() if r.status == "ok"}


class Pipeline(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.first, self.second = self.root / "first", self.root / "second"
        (self.root / "in").mkdir()
        self.versions = {name: [] for name in "abc"}
        #: The version of each input that the first step was last shown.
        self.shown = {}
        self.finished = set()
        self.withdrawn = {self.first: set(), self.second: set()}

    def teardown(self):
        shutil.rmtree(self.root)

    @initialize()
    def start(self):
        self.add_or_replace("a", damaged=False)
        self.add_or_replace("b", damaged=False)

    def link(self, name, target):
        (self.root / "in" / name).unlink(missing_ok=True)
        (self.root / "in" / name).symlink_to(target)

    @rule(name=names, damaged=st.booleans())
    def add_or_replace(self, name, damaged):
        number = len(self.versions[name])
        path = self.root / f"{name}{number}"
        path.write_text(path.name + " damaged" * damaged)
        os.utime(path, (number, number))
        self.versions[name].append(path)
        self.link(name, path)

    @rule(name=names, back=st.integers(1, 2))
    def restore(self, name, back):
        if self.versions[name]:
            self.link(name, self.versions[name][-back:][0])

    @rule(name=names)
    def hide(self, name):
        self.link(name, self.root / "offline")

    @rule(name=names)
    def remove(self, name):
        (self.root / "in" / name).unlink(missing_ok=True)

    @rule(slides=st.sets(names, min_size=1, max_size=2), later=st.booleans(), kill=kills)
    def withdraw(self, slides, later, kill):
        if not is_dataset(folder := self.second if later else self.first):
            return
        with killed_after(kill, announced_first=False):
            remove_slides(folder, slides)
        gone = {name for name in slides if name in Dataset(folder).removed}
        assert gone == slides or (kill == 0 and gone <= self.withdrawn[folder])  # all or none
        self.withdrawn[folder] |= gone
        self.finished -= {(folder, name) for name in gone}
        if kill is None:
            self.nothing_is_left_of_the_withdrawn(folder)

    def nothing_is_left_of_the_withdrawn(self, folder):
        for name in self.withdrawn[folder]:
            assert not list(folder.rglob(f"*{slide_key(name)}*"))

    @precondition(lambda self: any((self.root / "in").iterdir()))
    @rule(shard=shards, kill=kills)
    def first_step(self, shard, kill):
        files = sorted((self.root / "in").iterdir())
        present = {file.name: file.read_text() for file in files if file.exists()}
        self.shown |= present
        jobs = [Job(Record(slide_id=f.name), f, file_signature([f]), 1) for f in files]
        with killed_after(kill):
            run_batch(
                "first",
                jobs,
                lambda file, task: write_both(file.read_text(), task),
                [DatasetWriter(self.first, "tiles", Recipe())],
                concurrency=1,
                shard=shard,
                inputs=[self.root / "in"],
            )
        good = {name: text for name, text in present.items() if "damaged" not in text}
        if shard.count == 1 and kill is None:
            good = {n: text for n, text in good.items() if n not in self.withdrawn[self.first]}
            assert good.items() <= usable(self.first).items()
            self.nothing_is_left_of_the_withdrawn(self.first)

    @precondition(lambda self: usable(self.first) is not None)
    @rule(shard=shards, kill=kills)
    def second_step(self, shard, kill):
        source = Dataset(self.first)
        with killed_after(kill):
            run_batch(
                "second",
                dataset_jobs(source),
                lambda record, task: write_both(text_of(source, record), task),
                [DatasetWriter(self.second, "features", SECOND)],
                concurrency=1,
                shard=shard,
                inputs=[self.first],
            )
        if shard.count > 1 or kill is not None:
            return
        self.nothing_is_left_of_the_withdrawn(self.second)
        if self.withdrawn[self.first] & Dataset(self.second).stored.keys():
            assert "toolkit remove" in Dataset(self.second).unfinished()[-1]
        else:
            kept = usable(self.first).items()
            assert usable(self.second) == {
                name: text for name, text in kept if name not in self.withdrawn[self.second]
            }

    @invariant()
    def nothing_withdrawn_is_used(self):
        assert not self.withdrawn[self.first] & (usable(self.first) or {}).keys()
        assert not set.union(*self.withdrawn.values()) & (usable(self.second) or {}).keys()

    @invariant()
    def nothing_stale_passes_as_current(self):
        for folder in (self.first, self.second):
            assert (usable(folder) or {}).items() <= self.shown.items()

    @invariant()
    def nothing_finished_is_lost(self):
        """A result is whole in its place or, if a kill cut its replacement short, beside it."""
        for folder in filter(is_dataset, (self.first, self.second)):
            dataset = Dataset(folder)
            self.finished |= {(folder, n) for n, r in dataset.stored.items() if r.status == "ok"}
        for folder, name in self.finished:
            home = folder / slide_folder(name)
            record = Dataset(folder).stored[name]
            assert record.status == "ok"
            if not (home.with_name(f".{home.name}") / ".record.json").exists():
                assert text_of(Dataset(folder), record).startswith(name)


Pipeline.TestCase.settings = settings(
    derandomize=True, deadline=None, database=None, max_examples=150, stateful_step_count=25
)
TestPipeline = Pipeline.TestCase
