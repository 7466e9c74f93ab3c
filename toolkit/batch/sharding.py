"""Splitting one list of slides between processes that never talk to each other."""

import heapq
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from formats.errors import Refused
from toolkit.batch.job import UNREACHABLE as UNREACHABLE
from toolkit.batch.job import Job as Job

MAX_SHARDS = 100_000


@dataclass(frozen=True)
class Shard:
    """Share `index`, counted from 0, of `count`."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count <= MAX_SHARDS:
            raise Refused(
                f"There is no shard {self.index}/{self.count}. In I/N, I counts from 0 to N-1, "
                f"and N is at most {MAX_SHARDS}."
            )

    @classmethod
    def parse(cls, text: str | Self) -> Self:
        if not isinstance(text, str):
            return text
        if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())):
            raise Refused(f"--shard {text} is not of the form I/N. The first of four is 0/4.")
        return cls(int(match[1]), int(match[2]))


def split(costs: Mapping[str, int], count: int) -> list[list[str]]:
    """Deal slides, largest first, to the lightest shard. The input's order does not matter."""
    shards: list[list[str]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for slide_id in sorted(costs, key=lambda slide_id: (-costs[slide_id], slide_id)):
        load, index = loads[0]
        shards[index].append(slide_id)
        heapq.heapreplace(loads, (load + max(costs[slide_id], 1), index))
    return shards


WHOLE = Shard()
