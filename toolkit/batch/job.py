"""A slide to work on."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from formats.records import Record
from toolkit.batch.origins import Input

T = TypeVar("T")

# The signature of an input that cannot be looked at. Whatever was made from it stays as it is.
UNREACHABLE = ""


@dataclass(frozen=True)
class Job(Generic[T]):
    """`known` is the slide's record so far; if that is not ok, it is only carried.

    The work is redone when `signature` changes. `cost` balances shards and predicts time.
    A `problem` fails the slide without any work. `input` tells it from others with its id.
    One that `plans_first` begins early, and its work then calls `SlideWork.take_turn`.
    """

    known: Record
    source: T
    signature: str
    cost: int
    problem: str | None = None
    input: Input | None = None
    plans_first: bool = False
