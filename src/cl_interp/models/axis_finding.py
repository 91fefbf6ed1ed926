"""Finding a site's axes by running the model. Sizes alone cannot tell: a map of 96 × 96 positions
may have 96 channels."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from cl_interp.errors import InputError
from cl_interp.models.axes import Axes

_WEIGHTS_TRIED = 12
_CLASS_TOKEN = re.compile(r"cls|class_(token|emb)")
_OTHER_TOKENS = re.compile(r"reg(ister)?s?_|prompt")


@dataclass
class _Trace:
    """What ran before a site, in order."""

    layers: list[nn.Module] = field(default_factory=list)
    maps: list[tuple[int, int]] = field(default_factory=list)
    """The height and width of each convolution's output."""


@torch.no_grad()
def find_axes(
    site: str, module: nn.Module, activation_of: Callable[[Tensor], Tensor], inputs: Tensor
) -> Axes:
    """`activation_of` runs `module` as far as the site, and `inputs` are a few examples."""
    two = inputs[torch.arange(2) % len(inputs)]
    trace, activation = _traced(module, activation_of, two)
    if activation.ndim == 2 and len(activation) == 2:
        return Axes()
    three = activation_of(inputs[torch.arange(3) % len(inputs)]).shape
    batch = [
        axis
        for axis, sizes in enumerate(zip(activation.shape, three, strict=True))
        if sizes == (2, 3)
    ]
    if len(batch) != 1 or activation.ndim < 2:
        raise InputError(
            f"The site {site!r} has shape {tuple(activation.shape)} for 2 images and "
            f"{tuple(three)} for 3. Choose a site that has one axis of images."
        )
    others = [axis for axis in range(activation.ndim) if axis != batch[0]]
    candidates = [axis for axis in others if activation.shape[axis] > 1] or others[-1:]
    channels = candidates[0]
    if len(candidates) > 1:
        channels = _channel_axis(site, trace, activation, lambda: activation_of(two), candidates)
    axes = Axes(channels=channels, batch=batch[0])
    sizes = axes.position_sizes(activation.shape)
    if len(sizes) != 1:
        return replace(axes, grid=(sizes[0], sizes[1]) if len(sizes) == 2 else None)
    grid = _token_grid(sizes[0], trace.maps, inputs.shape)
    return replace(axes, grid=grid, class_token=_has_class_token(module, sizes[0], grid))


def _traced(
    module: nn.Module, activation_of: Callable[[Tensor], Tensor], inputs: Tensor
) -> tuple[_Trace, Tensor]:
    trace = _Trace()

    def note(layer: nn.Module, _: tuple, output: object) -> None:
        trace.layers.append(layer)
        if isinstance(layer, nn.Conv2d) and isinstance(output, Tensor):
            trace.maps.append((output.shape[-2], output.shape[-1]))

    with ExitStack() as stack:
        for layer in module.modules():
            stack.enter_context(layer.register_forward_hook(note))
        return trace, activation_of(inputs).clone()


def _channel_axis(
    site: str, trace: _Trace, activation: Tensor, again: Callable[[], Tensor], axes: list[int]
) -> int:
    """Change one unit of the latest layer. The site then changes at one index of its channel axis,
    and all along the others."""
    for _, weight in zip(range(_WEIGHTS_TRIED), _unit_weights(trace), strict=False):
        original = weight.data
        weight.data = original.clone()
        weight.data[0] += 1 + 8 * original.abs().max()
        try:
            energy = (again().double() - activation).square()
        finally:
            weight.data = original
        by_index = (energy.movedim(axis, 0).flatten(1).sum(1) for axis in axes)
        concentrated = [
            axis for axis, x in zip(axes, by_index, strict=True) if x.max() > 0.9 * x.sum()
        ]
        if len(concentrated) == 1:
            return concentrated[0]
    raise InputError(
        f"The site {site!r} has shape {tuple(activation.shape)} for 2 images, and running the "
        "model does not show which axis holds its units. Give its `axes`, such as "
        "{ channels = 1 }."
    )


def _unit_weights(trace: _Trace) -> Iterator[nn.Parameter]:
    """From the latest layer backwards, a weight whose first entry belongs to its first unit."""
    for layer in reversed(trace.layers):
        # Attention reads its output layer's weights without calling it.
        layer = layer.out_proj if isinstance(layer, nn.MultiheadAttention) else layer
        own = dict(layer.named_parameters(recurse=False))
        vectors = [own[name] for name in sorted(own) if own[name].ndim == 1]  # a bias first
        if isinstance(layer, nn.Linear | _ConvNd) and "weight" in own:
            vectors.append(own["weight"])
        yield from [weight for weight in vectors if len(weight) > 1][:1]


def _token_grid(
    tokens: int, maps: list[tuple[int, int]], inputs: torch.Size
) -> tuple[int, int] | None:
    """The largest map that the tokens can hold: one that a convolution made, or that merging its
    patches gives. With no convolution, patches are squares that tile the image."""
    if len(inputs) != 4:
        return None
    height, width = inputs[2:]
    grids = [(math.ceil(h / 2**n), math.ceil(w / 2**n)) for h, w in maps for n in range(6)] or [
        (height // side, width // side)
        for side in range(1, height + 1)
        if not height % side and not width % side
    ]
    # Tokens beside the patches, such as prompts, are fewer than the patches are.
    fitting = [
        grid for grid in reversed(grids) if 1 < math.prod(grid) <= tokens < 2 * math.prod(grid)
    ]
    return max(fitting, key=math.prod, default=None)


def _has_class_token(module: nn.Module, tokens: int, grid: tuple[int, int] | None) -> bool:
    names = " ".join(name for name, _ in module.named_parameters())
    if grid is None:
        return tokens > 1 and bool(_CLASS_TOKEN.search(names))
    named = bool(_CLASS_TOKEN.search(names)) or not _OTHER_TOKENS.search(names)
    return tokens > math.prod(grid) and named
