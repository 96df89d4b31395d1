"""The table of tasks. The guess is the first one that fits."""

from delegate.export.pipelines.parts import Task

TASKS: dict[str, Task] = {}
