"""Options that several steps share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from formats.errors import Refused
from formats.recipe import Tiling
from toolkit.batch.sharding import Shard
from toolkit.batch.summary import Summary
from toolkit.slides.options import ReaderName, Reading
from toolkit.workflows.keywords import among, with_options


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """`shard` is this job's share of the slides, and `workers` its cores: by default all allowed.

    A step's summary is `ok` if at most `max_failed` slides failed in it.
    """

    shard: Shard | str = "0/1"
    workers: int | None = None
    max_failed: int = 0

    def __post_init__(self) -> None:
        Shard.parse(self.shard)
        if self.workers is not None and self.workers < 1:
            raise Refused(f"--workers {self.workers} is out of range. Give 1 or more.")
        if self.max_failed < 0:
            raise Refused(f"--max-failed {self.max_failed} is out of range. Give 0 or more.")

    @property
    def for_runner(self) -> dict[str, Any]:
        return {"shard": Shard.parse(self.shard), "workers": self.workers}

    def with_max_failed(self, summary: Summary) -> Summary:
        return replace(summary, max_failed=self.max_failed)


def tiling_from(
    tiling: Tiling | None, magnification: float | None, options: Mapping[str, Any]
) -> Tiling | None:
    """The tiling that a call asks for, or None if it does not speak of one."""
    given = {name: value for name, value in among(Tiling, options).items() if value is not None}
    if magnification is not None:
        if magnification <= 0:
            raise Refused(f"--magnification {magnification} is out of range. 20 is 0.5 mpp.")
        if given.setdefault("mpp", 10 / magnification) != 10 / magnification:
            raise Refused("--mpp and --magnification disagree. Give one of them.")
    return with_options(tiling or Tiling(), given) if given else tiling


def reading_from(reading: Reading | None, options: Mapping[str, Any]) -> Reading:
    reading = with_options(reading or Reading(), options)
    check_choice("--reader", reading.reader, ReaderName)
    return reading


def check_choice(option: str, value: object, choices: Any) -> None:
    """`choices` is a Literal type."""
    if value not in get_args(choices):
        raise Refused(f"{option} cannot be {value!r}. Choose from {', '.join(get_args(choices))}.")


def refuse_input_as_output(inputs: Sequence[Path], out: Path) -> None:
    if out.resolve() in {path.resolve() for path in inputs}:
        raise Refused(
            f"{out} is both an input and --out, so a rerun could not tell the two apart. Choose "
            f"another folder, such as {out / 'out'}."
        )
