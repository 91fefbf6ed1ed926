"""Heads that a file keeps under another name than the model's, or in several pieces."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Float
from natsort import natsorted
from torch import Tensor, nn
from torch.nn.functional import linear, normalize
from torch.nn.parameter import is_lazy

from cl_interp.checkpoints.names import parent, sounds_like_copy, sounds_like_head

_WEIGHT = re.compile(r"(.+)\.weight|(.+\.weights?\.\d+)")


class CosineHead(nn.Module):
    """Logits that are `sigma` times the cosine between the features and each row of `weight`."""

    def __init__(self, weight: Float[Tensor, "output width"], sigma: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.float().clone())
        self.sigma = nn.Parameter(sigma.float().clone())

    def forward(self, x: Float[Tensor, "*image width"]) -> Float[Tensor, "*image output"]:
        """The logits."""
        return self.sigma * linear(normalize(x, dim=-1), normalize(self.weight, dim=-1))


@dataclass(frozen=True)
class SavedHead:
    """Layers of a file that, stacked, could be the model's head."""

    name: str
    tensors: dict[str, Tensor]
    """Its `weight`, and its `bias` or `sigma` if every piece has one."""
    sources: frozenset[str]
    """The file's names for them."""


def head_path(model: nn.Module, saved: Mapping[str, Tensor]) -> str | None:
    """The layer that another head could stand in for: one that the file lacks, or the last."""
    layers = [
        parent(name)
        for name, weight in model.named_parameters()
        if name.endswith(".weight") and not is_lazy(weight) and weight.ndim == 2
    ]
    lacking = [x for x in layers if f"{x}.weight" not in saved and sounds_like_head(x)]
    path = next(reversed(lacking or layers), None)
    if path is None or isinstance(model.get_submodule(parent(path)), nn.ModuleList | nn.ModuleDict):
        return None
    return path


def saved_heads(tensors: Mapping[str, Tensor], width: int, prefix: str) -> list[SavedHead]:
    """Every head among `tensors` that reads `width` features. Numbered layers make one head."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in natsorted(tensors):
        found = _WEIGHT.fullmatch(name)
        if found and tensors[name].shape[1:] == (width,):
            layer = found[1] or found[2]
            own = layer.removeprefix(prefix)
            if sounds_like_head(own) and not sounds_like_copy(own):
                families[re.sub(r"\d+$", "<i>", layer)][layer] = name
    return [_stacked(name, layers, tensors) for name, layers in families.items()]


def _stacked(name: str, layers: dict[str, str], tensors: Mapping[str, Tensor]) -> SavedHead:
    sources = list(layers.values())
    stacked = {"weight": torch.cat([tensors[weight] for weight in sources])}
    biases = [f"{layer}.bias" for layer in layers]
    if all(bias in tensors for bias in biases):
        stacked["bias"] = torch.cat([tensors[bias] for bias in biases])
        sources += biases
    owners = {x for layer in layers for x in (layer, parent(layer), parent(parent(layer)))}
    sigmas = [f"{owner}.sigma" for owner in owners if f"{owner}.sigma" in tensors]
    if sigmas and all(torch.equal(tensors[sigma], tensors[sigmas[0]]) for sigma in sigmas):
        stacked["sigma"] = tensors[sigmas[0]]
        sources += sigmas
    return SavedHead(name if len(layers) > 1 else next(iter(layers)), stacked, frozenset(sources))
