"""The labels that case pages set beside the predictions. They change no prediction."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from formats.errors import Refused, listed
from formats.records import Record
from formats.tensors import Array
from toolkit.cohort.values import Values
from toolkit.tables.labels import LabelTable, read_cells
from toolkit.tables.matching import match_rows
from toolkit.tables.options import LabelOptions, TableSource, parse_pairs
from toolkit.tables.reading import column_key
from toolkit.tables.rows import LabelRow
from toolkit.tasks.targets import Targets
from toolkit.tasks.task import Task

log = logging.getLogger(__name__)


def without_outcomes(options: LabelOptions) -> LabelOptions:
    return replace(
        options,
        label_column=None,
        time_column=None,
        event_column=None,
        censored_column=None,
        label_map={},
    )


@dataclass(frozen=True)
class CaseLabels:
    """Without a table that has labels, they are those that a pack carries."""

    targets: Targets
    table: LabelTable | None
    renames: dict[str, str]

    @classmethod
    def read(cls, targets: Targets, source: TableSource | None, options: LabelOptions) -> Self:
        """Where no column is named, the model's own are read. A status column is never guessed."""
        renames, first = parse_pairs(options.label_map, "--label-map", "OLD=NEW"), targets.tasks[0]
        follow_up = first.needs_follow_up
        first.refuse_other_columns(options)
        if source is None:
            return cls(targets, None, renames)
        if options.label_columns or options.follow_up:
            return cls(targets, LabelTable.read(source, options), renames)
        names = [task.target.name for task in targets.tasks if task.target.name]
        cells, table = read_cells(source, options, *names), None
        present = [name for name in names if column_key(name) in cells.headers]
        try:
            if not follow_up and (present or (len(targets.tasks) == 1 and first.target.classes)):
                table = LabelTable.of(cells, replace(options, label_column=present or None))
        except Refused as error:  # the table may be there for its patients alone
            log.info(f"predict: the pages show no labels. {error}")
        return cls(targets, table, renames)

    def of(self, records: Sequence[Record]) -> dict[str, list[Array]]:
        """Each slide's row of targets for each task, with NaN where it has none."""
        ids = [record.slide_id for record in records]
        rows = [LabelRow(record.label, values=record.values) for record in records]
        if self.table:
            try:
                matched = match_rows(self.table, ids).rows
                rows = [matched.get(name, LabelRow()) for name in ids]
            except Refused as error:
                log.warning(f"The pages show no labels from the table: {error}")
        values = Values(
            ids, rows, [self.table.table.name if self.table else "the input"] * len(ids)
        )
        columns = [self._targets(task, values) for task in self.targets.tasks]
        return {name: [column[at] for column in columns] for at, name in enumerate(ids)}

    def _targets(self, task: Task, values: Values) -> Array:
        column = task.target.name if len(self.targets.tasks) > 1 else None
        if column and self.table and not values.columns("label"):  # the table has just one of them
            if column_key(column) != column_key(self.table.headers["label"]):
                return np.full((len(values.ids), 1), np.nan)
            column = None
        if not task.target.classes:
            try:
                return task.read(values, column)
            except Refused as error:
                log.warning(f"The pages show no labels of {task.title}: {error}")
                return np.full((len(values.ids), len(task.truth)), np.nan)
        labels = [cell and self.renames.get(cell, cell) for cell in values.text("label", column)]
        if foreign := sorted(set(filter(None, labels)) - set(task.target.classes)):
            log.warning(
                f"The pages leave out the labels {listed(foreign)}, which are not among the "
                f"model's classes ({listed(task.target.classes, 20)}). See --label-map."
            )
        return task.targets_from([labels])
