"""Quick runs on the planted world."""

import torch

import cl_interp
from tests.cl_interp import planted

TASKS = planted.tasks(400, 200)


def study(checkpoints, **settings):
    defaults = {"scenario": "class", "analyses": [], "tasks": TASKS, "dictionary": planted.QUICK}
    return cl_interp.Study(checkpoints=checkpoints, **defaults | settings)


def run(out, checkpoints, **settings):
    return cl_interp.run(study(checkpoints, **settings), out)


@torch.no_grad()
def matrix(logits_of):
    """The Class-IL matrix of `logits_of(checkpoint, inputs)`, by a plain loop."""
    tests = [task.test.tensors for task in TASKS]
    return [
        [
            (logits_of(i, x)[:, : 2 * i + 2].argmax(1) == y).double().mean().item()
            if j <= i
            else None
            for j, (x, y) in enumerate(tests)
        ]
        for i in range(2)
    ]
