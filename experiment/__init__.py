"""The task file, the run folder and the report."""

from .finishing import finish, finish_run
from .preparation import Prepared, export, prepare
from .recorder import OnRound
from .run_folder import RoundRecord, RunFolder, Summary
from .starters.starter import init
from .task.file import TaskLike, load_task
from .task.task import Task

__all__ = [
    "OnRound",
    "Prepared",
    "RoundRecord",
    "RunFolder",
    "Summary",
    "Task",
    "TaskLike",
    "export",
    "finish",
    "finish_run",
    "init",
    "load_task",
    "prepare",
]
