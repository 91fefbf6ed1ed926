"""Finding the head by running the model, so that a dead layer is never taken for it."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from cl_interp.errors import InputError, suggest
from cl_interp.models.hooks import (
    Hook,
    HookInstaller,
    hooked,
    input_of,
    joined_input_of,
    shared_input_of,
)
from cl_interp.models.outputs import logits_of
from cl_interp.models.running import evaluating

JOINED = "+"
"""Stands between the paths of heads that each read a vector of their own, as DeiT's two do."""


def head_modules(model: nn.Module, head: list[str]) -> list[nn.Module]:
    """The modules that make up the head."""
    return [model.get_submodule(path) for paths in head for path in paths.split(JOINED)]


def features_installer(model: nn.Module, head: list[str]) -> HookInstaller:
    """The input of the head's modules: the one that they share, or each one's side by side."""
    return (joined_input_of if JOINED in head[0] else shared_input_of)(head_modules(model, head))


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of logits are the same but for rounding, to the last image."""
    if first.shape != second.shape:
        return False
    # Some frameworks mask the classes not yet seen with -inf.
    first, second = (x.float().nan_to_num(nan=torch.inf, neginf=0) for x in (first, second))
    rounding = 5e-3 if first.is_cuda else 2e-4  # convolutions on a GPU use TF32
    return bool((first - second).abs().max() <= rounding * second.abs().max() + 1e-12)


@torch.no_grad()
def find_head(model: nn.Module, inputs: Tensor, named: str | None = None) -> list[str]:
    """The paths of the last weighted modules whose one input, a vector, settles the logits."""
    with evaluating(model):
        groups = _vector_readers(model, inputs, named)
        logits = logits_of(model(inputs))
        for features, paths in _candidates(groups):
            # Given another image's features, a head gives that image's logits; given others
            # altogether, it gives other logits.
            rolled = _logits_from(model, inputs, paths, features.roll(1, 0))
            moved = _logits_from(model, inputs, paths, features.flip(1) + features.abs().max() + 1)
            if agree(rolled, logits.roll(1, 0)) and (named or not agree(moved, logits)):
                return paths
    if named:
        raise InputError(
            f"`head` is {named!r}, but the logits do not follow from one input vector of that "
            "module. Name the classifier that the model uses, or leave `head` out."
        )
    raise InputError(
        "No head was found: no module with weights takes one vector that settles the logits. Name "
        "it with `head`, or make the classifier a module, such as nn.Linear."
    )


def _candidates(groups: list[tuple[Tensor, list[str]]]) -> Iterator[tuple[Tensor, list[str]]]:
    """Each group from the last, and then the last two or three together."""
    yield from reversed(groups)
    for count in range(2, min(len(groups), 3) + 1):
        features, paths = zip(*groups[-count:], strict=True)
        if all(x.ndim == 2 for x in features):
            yield torch.cat(features, 1), [JOINED.join(group[0] for group in paths)]


def _logits_from(model: nn.Module, inputs: Tensor, head: list[str], features: Tensor) -> Tensor:
    with hooked({"features": (features_installer(model, head), lambda _: features.clone())}):
        return logits_of(model(inputs))


def _vector_readers(
    model: nn.Module, inputs: Tensor, named: str | None
) -> list[tuple[Tensor, list[str]]]:
    """Each vector per image that enters a module with a weight matrix, and the modules that it
    enters, in the order run."""
    modules = dict(model.named_modules())
    if named is not None and named not in modules:
        raise InputError(f"`head` is {named!r}, which is not a module. {suggest(named, modules)}")
    groups: list[tuple[Tensor, list[str]]] = []

    def note(path: str) -> Hook:
        def hook(x: Tensor) -> Tensor:
            if (
                x.ndim >= 2
                and x.numel() == len(inputs) * max(x.shape[1:])
                and x.is_floating_point()
            ):
                same = next((paths for seen, paths in groups if torch.equal(seen, x)), None)
                if same is None:
                    groups.append((x.clone(), [path]))
                elif not any(path == other or _inside(path, other) for other in same):
                    same.append(path)
            return x

        return hook

    wanted = {
        path: module
        for path, module in modules.items()
        if (_has_matrix(module) if named is None else path == named or _inside(path, named))
    }
    with hooked({path: (input_of(module), note(path)) for path, module in wanted.items()}):
        model(inputs)
    return groups if named is None else groups[:1]


def _has_matrix(module: nn.Module) -> bool:
    """A head of class means keeps them in a buffer, or in a plain attribute."""
    loose = (value for value in vars(module).values() if isinstance(value, Tensor))
    tensors = (*module.parameters(), *module.buffers(), *loose)
    return any(x.ndim >= 2 and x.is_floating_point() for x in tensors)


def _inside(path: str, outer: str) -> bool:
    return outer == "" or path.startswith(f"{outer}.")
