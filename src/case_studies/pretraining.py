"""Pretraining on images that a study's tasks leave out."""

from torch import nn

from cl_interp import Task
from cl_interp.models.heads import find_head
from cl_interp.training import Schedule, train


def pretrained(model: nn.Module, others: Task, schedule: Schedule, seed: int) -> nn.Module:
    """A copy of the model that has learned `others`, with its untrained head put back."""
    study = train(model, [others], scenario="class", schedule=schedule, seed=seed)
    trained = study.checkpoints[0]
    assert isinstance(trained, nn.Module)
    for path in find_head(model, others.test.tensors[0][:4]):
        trained.get_submodule(path).load_state_dict(model.get_submodule(path).state_dict())
    return trained
