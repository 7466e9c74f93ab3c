"""The tasks by name. Adding one is its class, and a line here."""

from formats.errors import Refused
from formats.model import ModelMetadata
from toolkit.tasks.classification import Classification
from toolkit.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification,)}


def task_of(metadata: ModelMetadata) -> Task:
    if metadata.task not in TASKS:
        raise Refused(
            f"This model's task is {metadata.task}, which this release does not know. Upgrade "
            "protobag-toolkit to use it."
        )
    return TASKS[metadata.task].for_model(metadata)
