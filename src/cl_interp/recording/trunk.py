"""Finding the layers that two checkpoints have in common, so that they are run once."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from cl_interp.errors import InputError
from cl_interp.memory import tolerating
from cl_interp.models.depth import depth_sites
from cl_interp.models.model import Model
from cl_interp.models.sites import FEATURES

_TRACED: WeakKeyDictionary[Model, dict[str, dict[str, bool]]] = WeakKeyDictionary()


@torch.no_grad()
def shared_site(leader: Model, other: Model) -> str | None:
    """The deepest block, or "features", from whose activations in `leader` the other model can go
    on. Both have the same weights up to there, and give the same bits."""
    if not (type(leader) is type(other) is Model) or leader.per_image or other.per_image:
        return None
    changed = set(_changed(leader.model, other.model))
    with tolerating(InputError):  # A block's axes may be unclear.
        for site in _called_later(leader):
            if (
                all(_used_later(changed, _called_later(x).get(site, {})) for x in (leader, other))
                and torch.equal(*(x.upto(site)(leader.example_inputs) for x in (leader, other)))
                and other.can_start_at(site)
            ):
                return site
    return None


def _changed(first: nn.Module, second: nn.Module) -> Iterator[str]:
    """The names of the tensors and plain attributes that differ, or that only one module has."""

    def state(model: nn.Module) -> dict[str, Any]:
        return {
            f"{path}.{name}".lstrip("."): value
            for path, module in model.named_modules(remove_duplicate=False)
            for name, value in (vars(module) | module._parameters | module._buffers).items()
            if isinstance(value, Tensor | int | float | str)
        }

    def equal(one: Any, other: Any) -> bool:
        if isinstance(one, Tensor) or isinstance(other, Tensor):
            return torch.is_tensor(one) and torch.is_tensor(other) and torch.equal(one, other)
        return bool(one == other)

    ours, theirs = state(first), state(second)
    return (name for name in ours | theirs if not equal(ours.get(name), theirs.get(name)))


def _used_later(names: set[str], is_late: dict[str, bool]) -> bool:
    """Whether each of these tensors belongs to a late module. One of a module that is never called
    counts for its parent, which may use it directly."""

    def owner(name: str) -> str:
        return name if name in is_late or not name else owner(name.rpartition(".")[0])

    return all(is_late.get(owner(name), False) for name in names)


def _called_later(model: Model) -> dict[str, dict[str, bool]]:
    """For "features" and each block, from the last: whether each module that is called is first
    called after it."""
    if model not in _TRACED:
        sites, order = [FEATURES], list[str | tuple[str]]()
        with tolerating(InputError):
            sites += reversed(depth_sites(model))

        def passed(site: str, x: Tensor) -> Tensor:
            order.append((site,))
            return x

        with ExitStack() as hooks:
            for site in sites:
                for handle in model.sites.installer(site)(partial(passed, site)):
                    hooks.enter_context(handle)
            for path, module in model.model.named_modules(remove_duplicate=False):
                hooks.enter_context(module.register_forward_pre_hook(partial(_note, order, path)))
            model.logits(model.example_inputs)
        first = {event: place for place, event in reversed(list(enumerate(order)))}
        paths = [event for event in first if isinstance(event, str)]
        _TRACED[model] = {site: {x: first[x] > first[site,] for x in paths} for site in sites}
    return _TRACED[model]


def _note(order: list, path: str, *_: object) -> None:
    order.append(path)
