"""The tasks, by the name that the setting `task` takes."""

from pointprime.errors import PointprimeError
from pointprime.pipeline.task import Task
from pointprime.subprocesses import repeat_on_all_ranks
from pointprime.tasks.detection.task import DetectionTask
from pointprime.tasks.segmentation.task import SegmentationTask

_BUILT_IN_TASKS = (SegmentationTask(), DetectionTask())
_tasks: dict[str, Task] = {task.name: task for task in _BUILT_IN_TASKS}


@repeat_on_all_ranks
def register_task(task: Task) -> None:
    """Make `task` available under its name, for training and for loading its models."""
    if any(task.name == built_in.name for built_in in _BUILT_IN_TASKS):
        raise PointprimeError(f"The task '{task.name}' is built in. Choose another name.")
    _tasks[task.name] = task


def get_task(name: str) -> Task:
    """Return the registered task of this name."""
    if name not in _tasks:
        raise PointprimeError(
            f"Bad setting: task = '{name}'. Use one of {', '.join(_tasks)}, or call register_task."
        )
    return _tasks[name]
