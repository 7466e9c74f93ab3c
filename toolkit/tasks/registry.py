"""The tasks by name. Adding one is its class, and its name here and in `options.py`."""

from formats.errors import Refused
from formats.model import ModelMetadata, Target
from toolkit.tasks.classification import Classification
from toolkit.tasks.regression import Regression
from toolkit.tasks.survival import Survival
from toolkit.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Regression, Survival)}


def task_for(target: Target) -> Task:
    if target.task not in TASKS:
        raise Refused(
            f"This model's task is {target.task}, which this release does not know. Upgrade "
            "protobag-toolkit to use it."
        )
    return TASKS[target.task](target)


def task_of(metadata: ModelMetadata) -> Task:
    """That of a model's first target. All its targets have the same kind of task."""
    return task_for(metadata.all_targets[0])
