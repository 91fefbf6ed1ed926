"""The training loop that every method shares."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.devices import chosen_device
from cl_interp.errors import InputError, require_one_of
from cl_interp.files import write_file
from cl_interp.keys import key_of
from cl_interp.progress import progress
from cl_interp.study.layout import Layout
from cl_interp.study.study import Study, Task
from cl_interp.training.method import CRITERIA, Learner, Method


@dataclass(frozen=True)
class Schedule:
    """How each task is trained. The optimiser starts anew, warms up, and decays by a cosine."""

    epochs: int = 5
    batch_size: int = 128
    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    """In the task scenario it spares the head, so that old tasks' rows stay frozen."""
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    augment: Callable[[Tensor], Tensor] | None = None
    """Applied to each batch of inputs."""
    criterion: str = "cross-entropy"
    """Or "squared": half the squared distance from the one-hot target."""

    def __post_init__(self) -> None:
        if min(self.epochs, self.batch_size) < 1:
            raise InputError("A schedule needs `epochs` and `batch_size` of at least 1.")
        require_one_of("criterion", self.criterion, CRITERIA)


def train(
    model: nn.Module,
    tasks: Sequence[Task],
    *,
    scenario: str,
    method: Method | None = None,
    schedule: Schedule | None = None,
    out: str | Path | None = None,
    start: int = 0,
    **settings: Any,
) -> Study:
    """Train a copy of `model` on the tasks in order, and return the study of its checkpoints.

    With `out`, each is saved there as `task_<t>.safetensors`, and a stopped run resumes.
    With `start`, `model` has already learned so many tasks, and stands for their checkpoints.
    `settings` are further fields of `Study`; its `seed` also seeds the training.
    """
    method, schedule = method or Method(), schedule or Schedule()
    study = Study(scenario=scenario, tasks=tasks, checkpoints=[model] * len(tasks), **settings)
    if not 0 <= start < len(tasks):
        raise InputError(f"`start` is {start}; it must be from 0 to {len(tasks) - 1}.")
    model = copy.deepcopy(model).to(device := chosen_device(study.device))
    key = key_of(model, scenario, study.seed, study.head, method, schedule, start) if out else ""
    checkpoints: list[Checkpoint | Callable[..., Any]] = []
    replay = []
    for task in study.layout.tasks:
        examples = study.examples(task, "train")
        inputs, labels = examples.read(range(len(examples)))
        targets = study.layout.targets(labels)
        key = key_of(key, inputs, targets, study.layout.choices(task, task)) if out else ""
        learner = _learner(model, study.layout, task, inputs, targets, examples.ids, schedule)
        learner.head_path = study.head
        path = Path(out, f"task_{task}.safetensors") if out else None
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(study.seed * 1000 + task)
            method.begin(learner)
            replay.append(method.replayed())
            if path and path.exists():
                model.load_state_dict(_saved(path, key))
            elif task >= start:
                _learn(learner, method, schedule)
            torch.manual_seed(study.seed * 1000 + 500 + task)
            model.eval()
            method.end(learner)
        checkpoints.append(snapshot := copy.deepcopy(model).cpu())
        if path:
            weights = {name: x.contiguous().clone() for name, x in snapshot.state_dict().items()}
            write_file(path, safetensors.torch.save(weights, {"training": key}))
    return replace(study, checkpoints=checkpoints, replay=replay if any(replay) else None)


def train_stream(
    model: nn.Module,
    tasks: Iterable[tuple[Tensor, Tensor]],
    classes: int,
    method: Method | None = None,
    schedule: Schedule | None = None,
    head: str | None = None,
) -> Iterator[Learner]:
    """Train `model` itself, where it is, on any number of tasks that share `classes` outputs.

    Each task is its inputs and targets. This yields after each, keeps no checkpoint, and draws on
    torch's own random generator.
    """
    method, schedule, labels = method or Method(), schedule or Schedule(), tuple(range(classes))
    layout, rows = Layout("domain", (labels,), {label: str(label) for label in labels}), 0
    for task, (inputs, targets) in enumerate(tasks):
        ids = torch.arange(rows, rows := rows + len(inputs))
        layout = replace(layout, classes=(labels,) * (task + 1))
        learner = _learner(model, layout, task, inputs, targets, ids, schedule)
        learner.head_path = head
        method.begin(learner)
        _learn(learner, method, schedule)
        model.eval()
        method.end(learner)
        yield learner


def _learner(
    model: nn.Module,
    layout: Layout,
    task: int,
    inputs: Tensor,
    targets: Tensor,
    ids: Tensor,
    schedule: Schedule,
) -> Learner:
    inputs, targets = (x.to(next(model.parameters()).device) for x in (inputs, targets))
    augment = schedule.augment or (lambda x: x)
    return Learner(model, layout, task, inputs, targets, ids, augment, criterion=schedule.criterion)


def _learn(learner: Learner, method: Method, schedule: Schedule) -> None:
    model, images, weights = learner.model, len(learner.inputs), learner.weights
    head = learner.head if learner.layout.scenario == "task" else []
    spared = {weight for module in head for weight in module.parameters()}
    groups = [
        {"params": [w for w in weights if w not in spared], "weight_decay": schedule.weight_decay},
        {"params": [w for w in weights if w in spared], "weight_decay": 0.0},
    ]
    optimizer = learner.optimizer = schedule.optimizer(
        groups, lr=schedule.learning_rate, fused=True
    )
    batches = math.ceil(images / schedule.batch_size)
    steps = schedule.epochs * batches
    rate = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda s: min(10 * (s + 1) / steps, (1 + math.cos(math.pi * s / steps)) / 2)
    )
    model.train()
    with progress(None, f"Training task {learner.task}", "steps", total=steps) as bar:
        for epoch in range(schedule.epochs):
            learner.epoch = epoch
            for rows in torch.randperm(images).to(learner.targets.device).tensor_split(batches):
                optimizer.zero_grad()
                inputs = learner.augment(learner.inputs[rows])
                loss = method.loss(learner, inputs, learner.targets[rows])
                loss.backward()
                optimizer.step()
                rate.step()
                method.stepped(learner)
                bar.update()
    optimizer.zero_grad()
    if not loss.isfinite():
        raise InputError(f"Training diverged on task {learner.task}. Lower the learning rate.")


def _saved(path: Path, key: str) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            ours = (file.metadata() or {}).get("training") == key
    except SafetensorError:
        ours = False
    if not ours:
        raise InputError(
            f"{path} is not from this training run: the model, data, seed, method or schedule "
            "differs, or their code does. Move it, or choose another folder."
        )
    return safetensors.torch.load_file(path)
