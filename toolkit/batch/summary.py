"""What a step did to its slides."""

import logging
from collections import Counter
from dataclasses import dataclass

from formats.records import Record
from toolkit.batch.job import UNREACHABLE as UNREACHABLE
from toolkit.batch.job import Job as Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """This shard's records, and the failures that are new in this step."""

    records: list[Record]
    failures: list[Record]
    skipped: int
    max_failed: int = 0

    @property
    def ok(self) -> bool:
        return len(self.failures) <= self.max_failed

    def log(self, step: str) -> None:
        counts = Counter(record.status for record in self.records)
        line = f"{step}: {counts['ok']} ok, {counts['empty']} empty, {counts['failed']} failed"
        if carried := counts["failed"] - len(self.failures):
            line += f" ({carried} in earlier steps)"
        if self.skipped:
            line += f"; {self.skipped} were already done"
        log.info(line, extra={"fields": {"step": step, "skipped": self.skipped, **counts}})
