"""Writing a run folder. It has one owner at a time, and one set of settings for good."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from formats.dataset import HEADER
from formats.errors import Refused
from formats.files import sha256, write_json
from formats.locks import sole_owner
from formats.paths import remove_tree
from formats.recipe import differences
from formats.run import (
    COST,
    CURVES,
    FOLDS,
    METRICS,
    MODEL,
    PREDICTIONS,
    RUN,
    SLIDES,
    RunHeader,
    read_header,
    run_damage,
)
from formats.storage.leases import confirm_leases
from formats.version import tag

log = logging.getLogger("toolkit.train")

_RESULTS = (MODEL, METRICS, PREDICTIONS, CURVES, COST, SLIDES)


class RunWriter:
    """Starts a run, or goes on with one that has the same `settings`.

    A stored run that lacks a setting was made with its value in `defaults`.
    """

    def __init__(
        self, path: Path, settings: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        self.path = path
        self._settings, self._defaults = (
            msgspec.json.decode(msgspec.json.encode(values)) for values in (settings, defaults)
        )
        taken = [name for name in (*_RESULTS, FOLDS, HEADER) if (path / name).exists()]
        if taken and not (path / RUN).is_file():
            raise Refused(
                f"{path} is not a run, and already has `{taken[0]}`. Choose another --out."
            )

    def write(self, train: Callable[[], Mapping[str, Any]]) -> None:
        """Call `train`, which writes the run's files and returns its metrics, unless it is done.

        The same call, started twice, waits for its twin. Any other is refused.
        """
        if self._is_finished():
            log.info(f"train: {self.path} is already finished")
            return
        with sole_owner(self.path, lambda: self._refuse_changes("is being")) as locked:
            trained = (self.path / MODEL).exists() or any(self.path.glob(f"{FOLDS}/*.safetensors"))
            if trained or not locked:
                self._refuse_changes("was")
            if not (self.path / RUN).is_file() or self._changes():
                remove_tree(self.path / FOLDS)
                write_json(self.path / RUN, RunHeader(settings=self._settings))
            if not self._is_finished():
                self._seal(train())

    def _is_finished(self) -> bool:
        return (self.path / RUN).is_file() and not self._changes() and not run_damage(self.path)

    def _seal(self, metrics: Mapping[str, Any]) -> None:
        """Write the metrics, and seal the run with its files' checksums."""
        confirm_leases()
        self._refuse_changes("was meanwhile")  # only where the file system has no locks
        write_json(self.path / METRICS, {"format": tag("metrics"), **metrics})
        paths = [self.path / name for name in _RESULTS] + sorted(self.path.glob(f"{FOLDS}/[!.]*"))
        files = {p.relative_to(self.path).as_posix(): sha256(p) for p in paths if p.is_file()}
        write_json(self.path / RUN, RunHeader(settings=self._settings, files=files))

    def _changes(self) -> str:
        if not (self.path / RUN).is_file():
            return ""
        stored = self._defaults | read_header(self.path).settings
        sides = {str(self.path): stored, "this call": self._settings}
        names = ["model"] if stored.get("model") != self._settings["model"] else self._settings
        return differences({side: {n: str(v.get(n)) for n in names} for side, v in sides.items()})

    def _refuse_changes(self, when: str) -> None:
        if changes := self._changes():
            raise Refused(
                f"{self.path} {when} trained in another way:\n{changes}\n"
                "A run is never written over: choose another --out. To resume that one, repeat "
                "its call on the same data and labels."
            )
