"""Methods that keep a network able to learn."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from cl_interp.analyses.ftle import differentiable_ftle
from cl_interp.errors import InputError
from cl_interp.models.running import evaluating
from cl_interp.training.method import Learner, Method


class FTLEPenalty(Method):
    """Add `strength · epoch · FTLE²` (*The Dual Nature of Plasticity Loss in Deep Continual
    Learning*), on the first `images` of each batch, with at most five iterations as there."""

    def __init__(self, strength: float = 0.05, images: int = 16) -> None:
        self.strength, self.images = strength, images

    def loss(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        with evaluating(learner.model):
            exponents = differentiable_ftle(learner.features, inputs[: self.images], max_steps=5)
        penalty = self.strength * learner.epoch * exponents.square().mean()
        return learner.loss(inputs, targets) + penalty


class ContinualBackprop(Method):
    """Dohare et al. (2024): each step, start anew the share `rate` of the units older than
    `maturity` steps, taking those that contribute least.

    `layers` pairs the path of each layer with that of the layer that reads it. By default these
    are the neighbours in each `nn.Sequential`, and each `fc1` with its `fc2`.
    """

    def __init__(
        self,
        rate: float = 1e-3,
        maturity: int = 100,
        decay: float = 0.99,
        layers: Sequence[tuple[str, str]] | None = None,
    ) -> None:
        self.rate, self.maturity, self.decay, self.layers = rate, maturity, decay, layers

    def begin(self, learner: Learner) -> None:
        if learner.task == 0:
            find = learner.model.get_submodule
            named = [(find(layer), find(reader)) for layer, reader in self.layers or ()]
            self._units = [_Units(*pair) for pair in named or _neighbours(learner.model)]
        if not self._units:
            raise InputError("No hidden layer was found. Name each with its reader in `layers`.")
        self._hooks = [x.reader.register_forward_pre_hook(x.watch) for x in self._units]

    @torch.no_grad()
    def stepped(self, learner: Learner) -> None:
        for units in self._units:
            outgoing = units.reader.weight.abs().transpose(0, 1).flatten(1).sum(1)
            units.utility.lerp_(units.activity * outgoing, 1 - self.decay)
            units.age += 1
            mature = units.age > self.maturity
            units.due += self.rate * int(mature.sum())
            if count := min(int(units.due), int(mature.sum())):
                utility = units.utility.cpu() / (1 - self.decay**units.age)
                least = utility.where(mature, torch.inf).topk(count, largest=False).indices
                units.renew(least, learner.optimizer.state if learner.optimizer else {})

    def end(self, learner: Learner) -> None:
        for hook in self._hooks:
            hook.remove()


class _Units:
    """One layer's units, between the weights that feed them and those that read them."""

    def __init__(self, layer: Any, reader: Any) -> None:
        self.layer, self.reader = layer, reader
        weight: Tensor = self.layer.weight.detach()
        self.scale, self.due, self.age = float(weight.std()), 0.0, torch.zeros(len(weight))
        self.utility, self.activity = weight.new_zeros(2, len(weight))

    def watch(self, reader: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        h = inputs[0].detach().abs()
        self.activity = h.movedim(-1 if isinstance(reader, nn.Linear) else 1, 0).flatten(1).mean(1)

    def renew(self, units: Tensor, moments: dict) -> None:
        """Fresh incoming weights, and no outgoing ones, so that the new units disturb nothing."""
        for weight, axis in ((self.layer.weight, 0), (self.layer.bias, 0), (self.reader.weight, 1)):
            for x in [] if weight is None else [weight, *moments.get(weight, {}).values()]:
                if isinstance(x, Tensor) and x.shape == weight.shape:
                    x.index_fill_(axis, units.to(x.device), 0)
        self.layer.weight[units] = self.scale * torch.randn_like(self.layer.weight[units])
        self.utility[units], self.age[units] = 0, 0
        self.due -= len(units)


def _neighbours(model: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    pairs: list[tuple[nn.Module, nn.Module]] = []
    for module in model.modules():
        chain = [
            child
            for name, child in module.named_children()
            if isinstance(child, nn.Linear | nn.Conv2d)
            and (isinstance(module, nn.Sequential) or name in ("fc1", "fc2"))
        ]
        pairs += [(a, b) for a, b in pairwise(chain) if len(a.weight) == b.weight.shape[1]]
    return pairs
