"""The training loop that every method shares."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from jaxtyping import Float, Int
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.devices import default_device
from cl_interp.errors import InputError
from cl_interp.files import write_file
from cl_interp.keys import key_of
from cl_interp.models.heads import find_head
from cl_interp.models.outputs import logits_of
from cl_interp.progress import progress
from cl_interp.study.layout import Layout
from cl_interp.study.study import Study, Task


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


@dataclass
class Learner:
    """What a method sees: the model, and the task that it is learning."""

    model: nn.Module
    layout: Layout
    task: int
    inputs: Tensor
    targets: Int[Tensor, " image"]
    ids: Int[Tensor, " image"]
    augment: Callable[[Tensor], Tensor]
    epoch: int = 0

    def __post_init__(self) -> None:
        choices = [self.layout.choices(task, self.task) for task in range(self.task + 1)]
        self._allowed = torch.zeros(len(choices), max(int(c.max()) for c in choices) + 1).bool()
        for task, columns in enumerate(choices):
            self._allowed[task, columns] = True
        self._allowed = self._allowed.to(self.targets.device)

    def logits(self, inputs: Tensor) -> Float[Tensor, "image output"]:
        """The model's logits, as far as the last output in use."""
        return logits_of(self.model(inputs))[:, : self._allowed.shape[1]]

    def masked(self, logits: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Logits with the outputs that each image's task (by default the current) cannot choose
        put out of reach."""
        return logits.masked_fill(~self._allowed[self.task if tasks is None else tasks], -1e4)

    def cross_entropy(self, inputs: Tensor, targets: Tensor, tasks: Tensor | None = None) -> Tensor:
        """The scenario's usual loss."""
        return nn.functional.cross_entropy(self.masked(self.logits(inputs), tasks), targets)


class Method:
    """Plain fine-tuning. Another method overrides some of these steps."""

    def begin(self, learner: Learner) -> None:
        """Before a task."""

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        """The loss on one batch of the current task."""
        return learner.cross_entropy(inputs, targets)

    def stepped(self, learner: Learner) -> None:
        """After each optimiser step."""

    def end(self, learner: Learner) -> None:
        """After a task. A resumed run calls `begin` and `end` on each saved task, with no steps."""

    def replayed(self) -> list[int]:
        """The ids of the old rows that are replayed during the current task."""
        return []


def train(
    model: nn.Module,
    tasks: Sequence[Task],
    *,
    scenario: str,
    method: Method | None = None,
    schedule: Schedule | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> Study:
    """Train a copy of `model` on the tasks in order, and return the study of its checkpoints.

    With `out`, each is saved there as `task_<t>.safetensors`, and a stopped run resumes.
    `settings` are further fields of `Study`; its `seed` also seeds the training.
    """
    method, schedule, device = method or Method(), schedule or Schedule(), default_device()
    study = Study(scenario=scenario, tasks=tasks, checkpoints=[model] * len(tasks), **settings)
    initial, model = copy.deepcopy(model), copy.deepcopy(model).to(device)
    key = key_of(
        initial.state_dict(), scenario, study.seed, _described(method), _described(schedule)
    )
    checkpoints: list[Checkpoint | Callable[..., Any]] = []
    replay = []
    for task in study.layout.tasks:
        examples = study.examples(task, "train")
        inputs, labels = examples.read(range(len(examples)))
        targets, key = study.layout.targets(labels), key_of(key, inputs, labels)
        augment = schedule.augment or (lambda x: x)
        learner = Learner(
            model, study.layout, task, inputs.to(device), targets.to(device), examples.ids, augment
        )
        path = Path(out, f"task_{task}.safetensors") if out else None
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(study.seed * 1000 + task)
            method.begin(learner)
            replay.append(method.replayed())
            if path and path.exists():
                model.load_state_dict(_saved(path, key))
            else:
                _learn(learner, method, schedule)
            torch.manual_seed(study.seed * 1000 + 500 + task)
            model.eval()
            method.end(learner)
        checkpoints.append(snapshot := copy.deepcopy(model).cpu())
        if path:
            weights = {name: x.contiguous().clone() for name, x in snapshot.state_dict().items()}
            write_file(path, safetensors.torch.save(weights, {"training": key}))
    return replace(study, checkpoints=checkpoints, replay=replay if any(replay) else None)


def _learn(learner: Learner, method: Method, schedule: Schedule) -> None:
    model, images = learner.model, len(learner.inputs)
    head = find_head(model, learner.inputs[:4]) if learner.layout.scenario == "task" else []
    spared = {weight for path in head for weight in model.get_submodule(path).parameters()}
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in weights if w not in spared], "weight_decay": schedule.weight_decay},
        {"params": [w for w in weights if w in spared], "weight_decay": 0.0},
    ]
    optimizer = schedule.optimizer(groups, lr=schedule.learning_rate, fused=True)
    batches = math.ceil(images / schedule.batch_size)
    steps = schedule.epochs * batches
    rate = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda s: min(10 * (s + 1) / steps, (1 + math.cos(math.pi * s / steps)) / 2)
    )
    model.train()
    with progress(None, f"Training task {learner.task}", "steps", total=steps) as bar:
        for learner.epoch in range(schedule.epochs):  # noqa: B020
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


def _described(settings: object) -> list[Any]:
    """An object's class and public values, free of memory addresses."""
    public = {name: x for name, x in vars(settings).items() if not name.startswith("_")}
    plain = {name: getattr(x, "__qualname__", x) for name, x in public.items()}
    return [type(settings).__qualname__, plain]


def _saved(path: Path, key: str) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            ours = (file.metadata() or {}).get("training") == key
    except SafetensorError:
        ours = False
    if not ours:
        raise InputError(
            f"{path} is not from this training run. Move it, or choose another folder."
        )
    return safetensors.torch.load_file(path)
