"""Finding the layers that two checkpoints have in common, so that they are run once."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from cl_interp.errors import InputError
from cl_interp.memory import tolerating
from cl_interp.models.depth import depth_sites
from cl_interp.models.model import Model
from cl_interp.models.sites import FEATURES


@torch.no_grad()
def shared_site(leader: Model, other: Model) -> str | None:
    """The deepest block, or "features", from whose activations in `leader` the other model can go
    on. Both have the same weights up to there, and give the same bits."""
    if not (type(leader) is type(other) is Model) or leader.per_image or other.per_image:
        return None
    changed, sites = set(_changed(leader.model, other.model)), [FEATURES]
    with tolerating(InputError):
        sites += reversed(depth_sites(leader))
    with tolerating(InputError):  # The other model may lack the site.
        for site in sites:
            if (
                all(_used_later(changed, model, site) for model in (leader, other))
                and torch.equal(*(x.upto(site)(leader.example_inputs) for x in (leader, other)))
                and other.can_start_at(site)
            ):
                return site
    return None


def _changed(first: nn.Module, second: nn.Module) -> Iterator[str]:
    """The names of the parameters and buffers that differ, or that only one module has."""

    def tensors(module: nn.Module) -> dict[str, Tensor]:
        parameters = dict(module.named_parameters(remove_duplicate=False))
        return parameters | dict(module.named_buffers(remove_duplicate=False))

    ours, theirs = tensors(first), tensors(second)
    for name in ours.keys() | theirs.keys():
        if not (name in ours and name in theirs and torch.equal(ours[name], theirs[name])):
            yield name


def _used_later(names: set[str], model: Model, site: str) -> bool:
    """Whether each of these tensors belongs to a module that is first called after the site. One
    of a module that is never called counts for its parent, which may use it directly."""
    is_late: dict[str, bool] = {}
    passed: list[Tensor] = []

    def mark(x: Tensor) -> Tensor:
        passed.append(x)
        return x

    with ExitStack() as hooks:
        for handle in model.sites.installer(site)(mark):
            hooks.enter_context(handle)
        for path, module in model.model.named_modules(remove_duplicate=False):

            def note(*_: object, path: str = path) -> None:
                is_late.setdefault(path, bool(passed))

            hooks.enter_context(module.register_forward_pre_hook(note))
        model.logits(model.example_inputs[:2])

    def owner(name: str) -> str:
        return name if name in is_late or not name else owner(name.rpartition(".")[0])

    return all(is_late.get(owner(name), False) for name in names)
