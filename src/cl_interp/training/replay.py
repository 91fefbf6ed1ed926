"""Methods that keep a few images of each old class."""

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from cl_interp.analyses.ntk import NetworkKernel
from cl_interp.errors import InputError
from cl_interp.training.method import Learner, Method


class Replay(Method):
    """Keep `per_class` images of each class, and add as many old images to a batch as new ones."""

    def __init__(self, per_class: int) -> None:
        if per_class < 0:
            raise InputError(f"`per_class` is {per_class}; it must be 0 or more.")
        self.per_class = per_class
        self._buffer: dict[str, Tensor] = {}

    def begin(self, learner: Learner) -> None:
        if learner.task == 0:
            self._buffer = {}

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        if not self.replayed_count:
            return learner.loss(inputs, targets)
        old = self.draw(len(inputs))
        # One forward pass, so that BatchNorm sees old and new images together.
        return learner.loss(
            torch.cat([inputs, learner.augment(old["inputs"])]),
            torch.cat([targets, old["targets"]]),
            torch.cat([torch.full_like(targets, learner.task), old["tasks"]]),
        )

    def end(self, learner: Learner) -> None:
        order = torch.randperm(len(learner.targets)).to(learner.targets.device)
        classes = learner.targets[order]
        rows = torch.cat([order[classes == c][: self.per_class] for c in classes.unique()])
        kept = self.keep(learner, rows)
        self._buffer = {
            name: torch.cat([self._buffer[name], new]) if self._buffer else new
            for name, new in kept.items()
        }

    def keep(self, learner: Learner, rows: Tensor) -> dict[str, Tensor]:
        """What the buffer holds of these rows of the task just learned."""
        return {
            "inputs": learner.inputs[rows],
            "targets": learner.targets[rows],
            "tasks": torch.full_like(rows, learner.task),
            "ids": learner.ids.to(rows.device)[rows],
        }

    def draw(self, count: int) -> dict[str, Tensor]:
        """Random rows of the buffer."""
        rows = torch.randint(self.replayed_count, (count,), device=self._buffer["ids"].device)
        return {name: values[rows] for name, values in self._buffer.items()}

    @property
    def replayed_count(self) -> int:
        """How many rows the buffer holds."""
        return len(self._buffer.get("ids", ()))

    def replayed(self) -> list[int]:
        return self._buffer["ids"].tolist() if self._buffer else []


class DarkReplay(Replay):
    """DER++ (Buzzega et al., 2020): replay that also holds the old images' logits where they were
    at the end of their task. `alpha` weighs the logits and `beta` the labels; `beta=0` is DER."""

    def __init__(self, per_class: int, alpha: float = 0.5, beta: float = 0.5) -> None:
        super().__init__(per_class)
        self.alpha, self.beta = alpha, beta

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        if not self.replayed_count:
            return learner.loss(inputs, targets)
        old = self.draw(len(inputs))
        new, again = learner.outputs(torch.cat([inputs, learner.augment(old["inputs"])])).chunk(2)
        return (
            learner.error(new, targets)
            + self.alpha * mse_loss(again, old["logits"])
            + self.beta * learner.error(again, old["targets"], old["tasks"])
        )

    @torch.no_grad()
    def keep(self, learner: Learner, rows: Tensor) -> dict[str, Tensor]:
        logits = torch.cat([learner.outputs(x) for x in learner.inputs[rows].split(256)])
        return super().keep(learner, rows) | {"logits": logits}


class Spectral(Replay):
    """The spectral regulariser (arXiv 2606.18024): `(μ/k) Σ_j (u_jᵀ [f − f_ref])²` for each old
    task, where `u_j` are the `k` leading eigenvectors of the tangent kernel of its kept images.
    Their labels are not used."""

    def __init__(self, per_class: int, modes: int = 10, strength: float = 10.0) -> None:
        super().__init__(per_class)
        self.modes, self.strength = modes, strength

    def begin(self, learner: Learner) -> None:
        super().begin(learner)
        if learner.task == 0:
            self._vectors = learner.inputs.new_zeros(0, 0)

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        if not self.replayed_count:
            return learner.loss(inputs, targets)
        outputs = learner.outputs(torch.cat([inputs, self._buffer["inputs"]]))
        drift = outputs[len(inputs) :] - self._buffer["logits"]
        penalty = self.strength / self.modes * (self._vectors @ drift.flatten()).square().sum()
        return learner.error(outputs[: len(inputs)], targets) + penalty

    def keep(self, learner: Learner, rows: Tensor) -> dict[str, Tensor]:
        kept = super().keep(learner, rows)
        if not len(rows):
            return kept
        trained = [name for name, x in learner.model.named_parameters() if x.requires_grad]
        kernel = NetworkKernel(learner.model, trained)
        vectors = kernel.modes(kept["inputs"], self.modes).vectors.flatten(1)
        self._vectors = torch.block_diag(self._vectors, vectors)
        return kept | {"logits": kernel.outputs(kept["inputs"])}
