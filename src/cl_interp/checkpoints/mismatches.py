"""The ways in which weights fail to fit a model. Each would otherwise look like forgetting."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from natsort import natsorted
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cl_interp.checkpoints.names import (
    is_head_or_copy,
    is_matched,
    listing,
    outside_blocks,
    sounds_like_copy,
    sounds_like_head,
    splits,
)
from cl_interp.errors import InputError

_Namer = Callable[[str], str]
"""From the model's name for a tensor to the file's."""
_REBUILD = "Check [model] and its `args`; a factory with a `task` parameter can follow growth."
_LAYER_PARTS = ("weight", "bias", "running_mean", "running_var", "sigma", "gamma", "lora_")


def require_complete(state: Mapping[str, Any], values: Mapping[str, Any], shown: _Namer) -> None:
    """Refuse a file that lacks any of the model's tensors."""
    if not (missing := [shown(name) for name in state if name not in values]):
        return
    remedy = f"Save the whole state dict, frozen layers included. {_REBUILD}"
    if any("lora_" in name for name in values) and not any("lora_" in name for name in state):
        remedy = "It has LoRA weights: name the PEFT folder, or add the adapters in a `factory`."
    raise InputError(f"{len(missing)} tensor(s) are missing: {listing(missing)}. {remedy}")


def require_shapes(state: Mapping[str, Any], values: Mapping[str, Any], shown: _Namer) -> None:
    """Refuse tensors of another shape than the model's, or two values for one tensor."""
    names = [name for name, x in state.items() if isinstance(x, Tensor) and not is_lazy(x)]
    wrong = [
        f"{shown(name)} is {tuple(values[name].shape)} in the file and {tuple(state[name].shape)} "
        "in the model"
        for name in names
        if isinstance(values[name], Tensor) and values[name].shape != state[name].shape
    ]
    if wrong:
        raise InputError(f"The weights do not fit: {listing(wrong, 2)}. {_REBUILD}")
    first: dict[int, str] = {}
    for name in names:
        twin = first.setdefault(id(state[name]), name)
        if twin != name and not torch.allclose(values[name], values[twin], 0, 0, equal_nan=True):
            raise InputError(f"The model ties {name} to {twin}, but the file does not. {_REBUILD}")


def require_no_surplus(model: nn.Module, unused: Collection[str], shown: _Namer) -> None:
    """Refuse tensors that belong inside the model: a further block, or a bias that it lacks."""
    modules = dict(model.named_modules(remove_duplicate=False))
    surplus = []
    for name in natsorted(unused):
        path, rest = [(s[:-1], rest) for s, rest in splits(name) if s[:-1] in modules][-1]
        module = modules[path]
        is_leaf = (
            not module._modules and rest.startswith(_LAYER_PARTS) and rest not in module._buffers
        )
        is_block = isinstance(module, nn.Sequential | nn.ModuleList) and rest[0].isdigit()
        is_dead = (
            sounds_like_head(path)
            and not isinstance(module, nn.ModuleList)
            and not module.state_dict()
        )
        if (is_leaf or is_block) and not is_dead and not sounds_like_copy(path):
            surplus.append(shown(name))
    if surplus:
        raise InputError(
            f"The file has more than the model that was built: {listing(surplus)}. {_REBUILD}"
        )


def require_all_used(unused: Iterable[str], ignore: Collection[str]) -> None:
    """Refuse weights of the saved network for which the model has no place, such as adapters or
    prompts. Dead heads and copies, such as teachers, may be left out."""
    left = [x for x in unused if not (is_matched(x, ignore) or is_head_or_copy(x))]
    if left:
        raise InputError(
            f"The file has weights that the model does not use: {listing(natsorted(left))}. Build "
            "the network that was trained, with a `factory` if need be. If they play no part in "
            "its predictions, list them under [model] `ignore`."
        )


def require_whole_width(
    model: nn.Module, saved: Mapping[str, Tensor], unused: Iterable[str]
) -> None:
    """Refuse one branch of a widening network, which can fit alone if it leaves out the head that
    reads them all."""
    heads = [x for x in model.parameters() if not is_lazy(x) and x.ndim == 2][-1:]
    for name in natsorted(unused):
        is_head = sounds_like_head(outside_blocks(name)) and not sounds_like_copy(name)
        if is_head and saved[name].ndim == 2 and heads:
            width, own = saved[name].shape[1], heads[0].shape[1]
            if width > own and not width % own and _has_branches(saved, unused):
                raise InputError(
                    f"The file's {name} reads {width} features, and the model that was built has "
                    f"{own}. For a backbone that widens, give the factory a `task` parameter, and "
                    "build a branch for each task so far."
                )


def _has_branches(saved: Mapping[str, Tensor], unused: Iterable[str]) -> bool:
    return any(saved[name].ndim > 1 and not is_head_or_copy(name) for name in unused)


def unsaved_layers(model: nn.Module) -> tuple[str, ...]:
    """A doubt for each plain list or dict of layers with weights, as EASE keeps its adapters."""
    saved = set(model.parameters())

    def is_unsaved(item: Any) -> bool:
        return isinstance(item, nn.Module) and not saved.issuperset(item.parameters())

    names = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, list | dict) and not sounds_like_copy(name)
        if any(map(is_unsaved, value.values() if isinstance(value, dict) else value))
    ]
    return tuple(
        f"The layers in {name} are in no state dict, so they are as the factory built them. To "
        "save them, keep them in an nn.ModuleList."
        for name in names
    )


def random_tensors(first: nn.Module, second: nn.Module, saved: bool = False) -> list[str]:
    """The tensors that differ between two builds; those of the state dict only if `saved`."""
    ours, theirs = tensors_of(first, saved), tensors_of(second, saved)
    return [name for name, x in ours.items() if not torch.allclose(x, theirs[name], 0, 0, True)]


def tensors_of(model: nn.Module, saved: bool) -> dict[str, Tensor]:
    """Tensors that no state dict holds (attributes, some buffers), and the rest if `saved`."""
    state = model.state_dict()
    loose = {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in (vars(module) | module._buffers).items()
        if isinstance(value, Tensor) and value.grad_fn is None and not value.is_sparse
    }
    return loose | state if saved else {n: x for n, x in loose.items() if n not in state}
