"""What the report calls a run, its tasks and its checkpoints."""

from cl_interp.report.sentences import task_name
from cl_interp.store.manifest import Manifest


def model_name(manifest: Manifest) -> str:
    """The study's name for it, or else its class's."""
    return manifest.model_name or manifest.checkpoints[0].kind or "the model"


def title(manifest: Manifest) -> str:
    """The study's own, or one that names the model and the data."""
    data = manifest.data_name or (f"{len(manifest.names)} classes" if manifest.names else "text")
    if manifest.is_one_data_set:
        return manifest.title or f"What {model_name(manifest)} lost on {data}"
    tasks = len(manifest.classes)
    return manifest.title or f"{model_name(manifest)} on {data}, {counted(tasks, 'task')}"


def subject(manifest: Manifest, task: int) -> str:
    """What an account is about: a task with its first classes, or the one data set."""
    if manifest.is_one_data_set:
        return f"The score on {manifest.data_name or 'the data'}"
    if manifest.scenario == "domain":
        return f"Task {task}"
    return task_name(task, manifest.layout.class_names(task))


def checkpoint_name(manifest: Manifest, checkpoint: int) -> str:
    """ "after task 2", or the name of one of several models on the same data."""
    if manifest.is_one_data_set:
        return manifest.checkpoints[checkpoint].name
    return f"after task {checkpoint}"


def step_name(manifest: Manifest, checkpoint: int) -> str:
    """ "task 1, step 50", or "end of task 1"."""
    task = manifest.layout.task_of(checkpoint)
    if checkpoint == task:
        return f"end of task {task}"
    return f"task {task}, step {manifest.checkpoints[checkpoint].step:,}"


def counted(count: int, noun: str) -> str:
    """ "1 task", "2,000 images"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}{'es' if noun[-1] == 's' else 's'}"
