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
    output_of,
    shared_input_of,
)
from cl_interp.models.outputs import logits_of
from cl_interp.models.running import evaluating

JOINED = "+"
"""Stands between the paths of heads that each read a vector of their own, as DeiT's two do."""
OUTPUT = "hook_out"
"""Ends the path of a module whose output is the features, where the head itself is no module."""


def head_modules(model: nn.Module, head: list[str]) -> list[nn.Module]:
    """The modules that make up the head, or the one that it follows."""
    paths = (path for joined in head for path in joined.split(JOINED))
    return [model.get_submodule(path.removesuffix(OUTPUT).removesuffix(".")) for path in paths]


def features_installer(model: nn.Module, head: list[str]) -> HookInstaller:
    """The input of the head's modules: the one that they share, or each one's side by side."""
    modules = head_modules(model, head)
    if head[0].endswith(OUTPUT):
        return output_of(modules[0], first=True)
    return (joined_input_of if JOINED in head[0] else shared_input_of)(modules)


def agree(first: Tensor, second: Tensor, rounding: float | None = None) -> bool:
    """Whether two sets of logits are the same but for rounding, to the last image."""
    if first.shape != second.shape:
        return False
    # Some frameworks mask the classes not yet seen with -inf.
    first, second = (x.float().nan_to_num(nan=torch.inf, neginf=0) for x in (first, second))
    rounding = rounding or (5e-3 if first.is_cuda else 2e-4)  # convolutions on a GPU use TF32
    return bool((first - second).abs().max() <= rounding * second.abs().max() + 1e-12)


@torch.no_grad()
def find_head(model: nn.Module, inputs: Tensor, named: str | None = None) -> list[str]:
    """The paths of the last weighted modules whose one input, a vector, settles the logits. If
    there are none, as before CLIP's fixed vectors, that of the last such output of a module."""
    with evaluating(model):
        logits = logits_of(model(inputs))
        for features, paths in _candidates(model, inputs, logits, named):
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
        "No head was found: no module takes or gives one vector that settles the logits. Name it "
        "with `head`, or make the classifier a module, such as nn.Linear. For a model that returns "
        f'features, set a `classifier` and head = "{OUTPUT}".'
    )


def _candidates(
    model: nn.Module, inputs: Tensor, logits: Tensor, named: str | None
) -> Iterator[tuple[Tensor, list[str]]]:
    """The likeliest first. A model of vectors is its own head only if nothing inside it is."""
    is_output = named is not None and named.endswith(OUTPUT)
    readers = [] if is_output else list(_alone_and_joined(_vector_readers(model, inputs, named)))
    yield from (reader for reader in readers if reader[1] != [""])
    if named is None or is_output:
        for path, x in reversed(_vector_outputs(model, inputs).items()):
            if path == named or (named is None and not agree(x, logits)):
                yield x, [path]
    yield from (reader for reader in readers if reader[1] == [""])


def _vector_outputs(model: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
    """The output of each module that gives one vector per image, in the order run."""
    found: dict[str, Tensor] = {}

    def note(path: str) -> Hook:
        def hook(x: Tensor) -> Tensor:
            if x.ndim == 2 and len(x) == len(inputs) and x.is_floating_point():
                found[f"{path}.{OUTPUT}".lstrip(".")] = x.clone()
            return x

        return hook

    with hooked({path: (output_of(x, True), note(path)) for path, x in model.named_modules()}):
        model(inputs)
    return found


def _alone_and_joined(groups: list[tuple[Tensor, list[str]]]) -> Iterator[tuple[Tensor, list[str]]]:
    """Each group from the last, and then the last two or three together."""
    for features, paths in reversed(groups):
        if len(paths) > 1:  # A prompt pool reads the same vector while its prompts are zero.
            yield features, paths[-1:]
        yield features, paths
    for count in range(2, min(len(groups), 3) + 1):
        vectors, readers = zip(*groups[-count:], strict=True)
        if all(x.ndim == 2 for x in vectors):
            yield torch.cat(vectors, 1), [JOINED.join(group[0] for group in readers)]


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
