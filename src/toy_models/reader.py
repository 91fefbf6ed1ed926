"""The feature-reader model (arXiv 2601.22012): an encoder of sparse features, and linear probes.

Leading axes are batch axes: one `Reader` holds a network for every seed and sweep point.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from cl_interp.errors import InputError
from cl_interp.features.geometry import unit
from toy_models.tasks import Task


@dataclass(frozen=True)
class Reader:
    """`h = f @ embedding`, then each further layer; a probe reads `h @ probe.T`."""

    embedding: Float[Tensor, "*#batch feature width"]
    probes: Float[Tensor, "*#batch probe output width"]
    layers: tuple[Float[Tensor, "... width width"], ...] = ()
    relu: bool = False
    """Whether each further layer rectifies its input."""
    residual: bool = False
    """Whether each further layer adds to its input, or replaces it."""
    gain: float = 1.0
    """A fixed factor on each further layer's output."""

    @property
    def linear(self) -> bool:
        """Whether activations are a linear function of the features."""
        return not (self.relu and self.layers)

    @property
    def directions(self) -> Float[Tensor, "*batch feature width"]:
        """`Φ`: the activation when each feature fires alone, at 1."""
        return self._deepen(self.embedding)

    def encode(
        self, features: Float[Tensor, "... example feature"]
    ) -> Float[Tensor, "... example width"]:
        """The activations that the probes read."""
        return self._deepen(features @ self.embedding)

    def probe(self, index: int) -> Float[Tensor, "*batch output width"]:
        """One task's readout."""
        return self.probes[..., index, :, :]

    def _deepen(self, h: Tensor) -> Tensor:
        for layer in self.layers:
            branch = (h.relu() if self.relu else h) @ (self.gain * layer)
            h = h + branch if self.residual else branch
        return h


def random_reader(
    features: int,
    width: int,
    generator: Generator,
    *,
    batch: tuple[int, ...] = (),
    probes: int = 1,
    outputs: int = 1,
    depth: int = 1,
    relu: bool = False,
    residual: bool = False,
    gain: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> Reader:
    """An untrained network. Features and probes start at length 1, and about keep it at any depth:
    plain layers start as rotations, and residual ones at zero."""
    if min(features, width, probes, outputs, depth) < 1:
        raise InputError("A reader needs at least 1 feature, dimension, probe, output and layer.")

    def normal(*shape: int) -> Tensor:
        return torch.randn(*batch, *shape, generator=generator, dtype=dtype)

    embedding, readouts = unit(normal(features, width)), unit(normal(probes, outputs, width))
    scale = 0 if residual else (2**0.5 if relu else 1) / gain
    layers = tuple(scale * torch.linalg.qr(normal(width, width)).Q for _ in range(depth - 1))
    return Reader(embedding, readouts, layers, relu, residual, gain)


def expected_loss(reader: Reader, task: Task, probe: int) -> Float[Tensor, "..."]:
    """`½ E‖ŷ − y‖²` of a linear network, exactly."""
    if not reader.linear:
        raise InputError(
            "A ReLU network's loss has no closed form. Use `squared_loss` on a sample."
        )
    error = reader.directions @ reader.probe(probe).mT - task.weights
    return (error * (task.second_moment @ error)).sum((-2, -1)) / 2


def squared_loss(
    reader: Reader, task: Task, probe: int, features: Float[Tensor, "... example feature"]
) -> Float[Tensor, "..."]:
    """`½ ‖ŷ − y‖²`, averaged over examples."""
    error = reader.encode(features) @ reader.probe(probe).mT - features @ task.weights
    return error.square().sum(-1).mean(-1) / 2


def cross_entropy(
    reader: Reader, task: Task, probe: int, features: Float[Tensor, "... example feature"]
) -> Float[Tensor, "..."]:
    """Mean cross-entropy, where the class is the largest target. Tied classes share the label."""
    if task.weights.shape[-1] < 2:
        raise InputError("Cross-entropy needs an output for each class: give at least 2 outputs.")
    targets = features @ task.weights
    right = targets == targets.amax(-1, keepdim=True)
    log_chance = (reader.encode(features) @ reader.probe(probe).mT).log_softmax(-1)
    return -((log_chance * right).sum(-1) / right.sum(-1)).mean(-1)


def silent_loss(task: Task) -> Float[Tensor, "..."]:
    """`½ E‖y‖²`, the loss of always answering 0. A *relative error* is a loss over this."""
    return (task.weights * task.cross_moment).sum((-2, -1)) / 2
