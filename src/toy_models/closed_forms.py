"""What gradient descent does to a one-layer linear reader with fixed probes, under squared loss.

The model is that of arXiv 2601.22012; the derivation is ours. `Σ` and `β` are a task's moments, `w`
its probe, and `γ = Φ wᵀ` what the probe reads from each feature. The docstrings give the case of
one output; the functions take any number. Leading axes are batch axes.
"""

from jaxtyping import Float
from torch import Tensor
from torch.linalg import pinv

from toy_models.tasks import Task

Directions = Float[Tensor, "*#batch feature width"]
Probe = Float[Tensor, "*#batch output width"]
OldProbe = Float[Tensor, "*#batch old_output width"]
Readings = Float[Tensor, "*#batch feature output"]


def pull(directions: Directions, probe: Probe, task: Task) -> Readings:
    """`β − Σγ`: how hard the task pulls on each feature's reading."""
    return task.cross_moment - task.second_moment @ directions @ probe.mT


def feature_update(directions: Directions, probe: Probe, task: Task, rate: float) -> Directions:
    """`Δφ_i = η (β − Σγ)_i w`: one step moves every feature along the probe."""
    return rate * pull(directions, probe, task) @ probe


def demand(directions: Directions, probe: Probe, task: Task) -> Readings:
    """`δ = Σ⁺ (β − Σγ)`: how far the task needs each feature's reading to change."""
    return pinv(task.second_moment, hermitian=True) @ pull(directions, probe, task)


def converged_change(directions: Directions, probe: Probe, task: Task) -> Directions:
    """`Δφ_i = δ_i w / ‖w‖²`: the sum of all steps."""
    return demand(directions, probe, task) @ pinv(probe).mT


def alignment(old_probe: OldProbe, probe: Probe) -> Float[Tensor, "*#batch old_output output"]:
    """`α = w_A·w_B / ‖w_B‖²`: how much of a change made for the new probe the old one reads."""
    return old_probe @ pinv(probe)


def loss_rise(
    directions: Directions, old_probe: OldProbe, old: Task, probe: Probe, task: Task
) -> Float[Tensor, "*#batch"]:
    """`½ α² δᵀ Σ_A δ`: how far learning `task` raises the old loss from its optimum."""
    misread = demand(directions, probe, task) @ alignment(old_probe, probe).mT
    return (misread * (old.second_moment @ misread)).sum((-2, -1)) / 2
