"""Bringing the parts of a model that grow from task to task to the size that a file has."""

import copy
import re
from collections.abc import Mapping
from string import digits

import torch
from natsort import natsorted
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

from cl_interp.checkpoints.names import parent, sounds_like_head, under

_Members = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict
_PER_TASK = re.compile("task|bias|adapter|prompt|expert|lora|mask|scale")


def match_members(model: nn.Module, tensors: Mapping[str, Tensor], task: int) -> None:
    """Give each collection with one member for each task the members that the file has.

    Others are left as they are, so that a missing block remains an error.
    """
    for path, module in list(model.named_modules()):
        start = f"{path}." if path else ""
        if isinstance(module, _Members):
            saved = natsorted({name.partition(".")[0] for name in under(tensors, start)})
            if _is_per_task(path, len(saved), task):
                _set_members(module, saved, under(tensors, start))
        _add_numbered_buffers(module, under(tensors, start) if module._buffers else {})
        for name in [name for name, value in vars(module).items() if isinstance(value, Tensor)]:
            if start + name in tensors:  # It was saved beside the state dict, as RanPAC's must be.
                module.register_buffer(name, vars(module).pop(name))
        for name in [name for name, value in vars(module).items() if value is None]:
            if (layer := _linear(under(tensors, f"{start}{name}."))) is not None:
                setattr(module, name, layer)


def _add_numbered_buffers(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """A head that has `mask_0` gets the file's `mask_1`, as Avalanche's do with each task."""
    stems = {name.rstrip(digits) for name in module._buffers if name[-1] in digits}
    for name, tensor in tensors.items():
        if name[-1] in digits and name.rstrip(digits) in stems and not hasattr(module, name):
            module.register_buffer(name, tensor.clone())


def _is_per_task(path: str, members: int, task: int) -> bool:
    if re.search("head|classif", path.lower()) and not re.search("block|layer|attn", path.lower()):
        return members > task
    name = path.rpartition(".")[2]
    return members == task + 1 and bool(sounds_like_head(name) or _PER_TASK.search(name.lower()))


def _set_members(members: nn.Module, saved: list[str], tensors: Mapping[str, Tensor]) -> None:
    is_list = isinstance(members, nn.ModuleList | nn.ParameterList)
    if is_list and saved != [str(place) for place in range(len(saved))]:
        return
    own = {**members._modules, **members._parameters}
    inputs = {tuple(x.shape[1:] for x in _tensors_of(member)) for member in own.values()}
    # Members that are not alike follow one another, as layers do, rather than stand side by side.
    if len(inputs) > 1 or inputs == {()}:
        return
    template = next(reversed(own.values()), None)
    added: dict[str, object] = {}
    for name in (name for name in saved if name not in own):
        if name in tensors:
            added[name] = nn.Parameter(torch.empty_like(tensors[name], dtype=torch.float32))
        elif template is not None:
            added[name] = copy.deepcopy(template)
        elif (layer := _linear(under(tensors, f"{name}."))) is not None:
            added[name] = layer
        else:
            return
    for name in own.keys() - set(saved):
        delattr(members, name)
    for name, member in added.items():
        setattr(members, name, member)
    if isinstance(members, nn.ParameterList):
        members._size = len(saved)
    elif isinstance(members, nn.ParameterDict):
        members._keys = dict.fromkeys(saved)


def _tensors_of(member: object) -> list[Tensor]:
    if isinstance(member, nn.Module):
        return [x for x in member.parameters() if not is_lazy(x)]
    return [member] if isinstance(member, Tensor) else []


def _linear(tensors: Mapping[str, Tensor]) -> nn.Linear | None:
    if tensors.keys() != {"weight", "bias"} or tensors["weight"].ndim != 2:
        return None
    rows, width = tensors["weight"].shape
    return nn.utils.skip_init(nn.Linear, width, rows)


def resize_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give heads the file's number of rows, and buffers its shapes. Nothing else may differ."""
    last = parent(next(reversed(dict(model.named_parameters())), ""))
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, _NormBase | nn.LayerNorm | nn.GroupNorm) or (
            isinstance(module, _ConvNd) and path != last
        ):
            continue
        start = f"{path}." if path else ""
        for name, buffer in module._buffers.items():
            saved = tensors.get(start + name)
            if saved is not None and (buffer is None or buffer.shape != saved.shape):
                module._buffers[name] = saved.clone()
        layer = [tensors[start + name] for name in ("weight", "bias") if start + name in tensors]
        if len({x.shape[:1] for x in layer}) > 1:
            continue
        for name, weight in module.named_parameters(recurse=False):
            saved = tensors.get(start + name)
            if saved is None or is_lazy(weight) or saved.shape == weight.shape:
                continue
            if saved.ndim == weight.ndim and saved.shape[1:] == weight.shape[1:]:
                weight.data = weight.new_empty(saved.shape)
                if isinstance(module, nn.Linear):
                    module.out_features = len(saved)
