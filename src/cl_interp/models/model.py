"""A classifier as the pipeline sees it: logits, activations at sites, and readouts from them."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial

import torch
from jaxtyping import Float
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cl_interp.errors import InputError
from cl_interp.memory import is_out_of_memory, tolerating
from cl_interp.models.axes import Axes
from cl_interp.models.axis_finding import find_axes
from cl_interp.models.heads import agree, features_installer, find_head
from cl_interp.models.hooks import Hook
from cl_interp.models.outputs import logits_of
from cl_interp.models.products import FastProducts
from cl_interp.models.readouts import Head, Readout, extract_head
from cl_interp.models.sites import FEATURES, Sites
from cl_interp.models.vit_names import BY_HEAD

Outputs = tuple[Tensor, dict[str, Tensor]]
"""The logits, and each site's activations as (image, position, width), in the order run."""

MAX_WIDTH = 16384
"""The widest site that is studied."""
_BATCH_BYTES = {"cpu": (2**23, 2**25), "cuda": (2**28, 2**28)}
"""The least and most bytes in a batch's largest activation. Small ones stay in a CPU's cache, but
a batch must be large enough to repay reading the weights."""


class SiteInfo(BaseModel, frozen=True):
    """The shape of a site's activations for one image."""

    positions: int
    width: int
    grid: tuple[int, int] | None
    """The rows and columns of the image that the last positions cover."""
    cuts: bool
    """Whether it is a bottleneck: no skip connection bypasses it, so the logits follow from it."""
    class_token: bool | None = None
    """Whether its first position is one. None means that it is, unless the grid has them all."""
    channels: int | None = None
    """The axis of the model's activation that was read as its units."""


class Reached(Exception):
    """Ends a forward pass at the site that was asked for."""


class Model:
    """Runs a module on batches, and gives each site's axes, activations and readout.

    It takes over `model` and puts it in evaluation mode. `example_inputs` are a few different
    inputs, on which it finds the head, unless `head` names it, and each site's axes, unless `axes`
    gives them. Every method is differentiable, and takes inputs on any device.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Tensor,
        head: str | list[str] | None = None,
        axes: Mapping[str, Axes] | None = None,
    ) -> None:
        model.eval()
        self.model, self._given_axes = model, dict(axes or {})
        self._axes: dict[str, Axes] = {}
        self._readouts: dict[str, bool | None] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._infos: dict[str, SiteInfo] = {}
        self.example_inputs = self.placed(example_inputs)
        self.example_logits = _checked_logits(model, self.example_inputs)
        self.per_image = False
        """Whether each image is run alone, because its logits would depend on the others."""
        self.head_paths = (
            head if isinstance(head, list) else find_head(model, self.example_inputs, head)
        )
        self.sites = Sites(model, features_installer(model, self.head_paths))

    @torch.no_grad()
    def isolate_images(self) -> None:
        """Set `per_image` if any of the example inputs, which should be of several tasks, gets
        other logits alone than among the rest. A batch of one task would tell such a model its
        task."""
        for path, module in self.model.named_modules():
            if isinstance(module, _BatchNorm) and module.running_mean is None:
                raise InputError(
                    f"The BatchNorm layer {path!r} keeps no running statistics, so an image has no "
                    "logits of its own: they depend on its batch. Train with track_running_stats."
                )
        alone = None
        with tolerating(RuntimeError, ValueError, InputError):  # It may squeeze a batch of one.
            alone = torch.cat([self.logits(x) for x in self.example_inputs.split(1)])
        if alone is not None and not agree(alone, self.example_logits):
            self.per_image = True
            self.example_logits = self.logits(self.example_inputs)

    def _batches(self, inputs: Tensor) -> Sequence[Tensor]:
        return inputs.split(1) if self.per_image else [inputs]

    @property
    def device(self) -> torch.device:
        """Where the model's weights are."""
        return next(self.model.parameters()).device

    def placed(self, inputs: Tensor) -> Tensor:
        """Inputs on the model's device and, unless they are indices, in its precision."""
        weight = next(self.model.parameters(), inputs)
        indices = inputs.dtype in (torch.int32, torch.int64)
        return inputs.to(
            weight.device, None if indices else weight.dtype, non_blocking=weight.is_cuda
        )

    def logits(
        self, inputs: Tensor, hooks: Mapping[str, Hook] | None = None
    ) -> Float[Tensor, "image output"]:
        """The logits, with the activation at each site in `hooks` passed through its function."""
        batches = self._batches(self.placed(inputs))
        return _joined([self._logits_with(hooks or {}, batch) for batch in batches])

    def _logits_with(self, hooks: Mapping[str, Hook], inputs: Tensor) -> Tensor:
        plain = torch.is_grad_enabled() or not inputs.is_cpu
        with nullcontext() if plain else FastProducts():
            return logits_of(self.sites.run(hooks, inputs))

    def run(self, inputs: Tensor, sites: Sequence[str]) -> Outputs:
        """The logits, and a copy of each site's activations."""
        return self._recorded(partial(self.logits, inputs), sites)

    def can_start_at(self, site: str) -> bool:
        """Whether `run_from` gives the model's own logits from this site."""
        return self.readout(site) is not None and bool(self._readouts[site])

    def run_from(
        self, site: str, h: Float[Tensor, "image position width"], sites: Sequence[str]
    ) -> Outputs:
        """`run`, from a site's activations on. `sites` come after it."""
        return self._recorded(partial(self._rest, site, h, self.example_inputs[:1]), sites)

    def _rest(self, site: str, h: Tensor, stand_ins: Tensor, hooks: Mapping[str, Hook]) -> Tensor:
        """The logits with `h` at a site. The layers before it run on `stand_ins`."""
        activation = self.axes(site).from_positions(self.placed(h), self.shape(site)).clone()
        return self._logits_with({**hooks, site: lambda _: activation}, stand_ins.contiguous())

    def _recorded(
        self, forward: Callable[[dict[str, Hook]], Tensor], sites: Sequence[str]
    ) -> Outputs:
        axes = {site: self.axes(site) for site in sites}
        cache: dict[str, list[Tensor]] = {}

        def keep(site: str) -> Hook:
            def hook(x: Tensor) -> Tensor:
                cache.setdefault(site, []).append(axes[site].as_positions(x).clone())
                return x

            return hook

        logits = forward({site: keep(site) for site in sites})
        return logits, {site: _joined(parts) for site, parts in cache.items()}

    def upto(self, site: str) -> Callable[[Tensor], Tensor]:
        """The function from inputs to a site's activations, as (image, position, width)."""
        axes = self.axes(site)
        return lambda inputs: _joined(
            [axes.as_positions(self._activation(site, batch)) for batch in self._batches(inputs)]
        )

    def _activation(self, site: str, inputs: Tensor) -> Tensor:
        """A site's activation as the model has it. Nothing after the site is run."""
        found = []

        def stop(x: Tensor) -> Tensor:
            found.append(x)
            raise Reached

        with suppress(Reached):
            self._logits_with({site: stop}, self.placed(inputs))
        return found[0]

    def axes(self, site: str) -> Axes:
        """How to read a site's activations."""
        if site.endswith(BY_HEAD):
            raise InputError(
                f"The site {site!r} has an axis of heads, so it is no vector for each token. "
                "Take that block's 'attn.qkv', or 'attn.proj.hook_in' for all heads' z."
            )
        if site not in self._axes:
            inputs, axes = self.example_inputs, self._given_axes.get(site)
            axes = axes or find_axes(site, self.model, partial(self._activation, site), inputs)
            axes.require_fit(site, self.shape(site), len(inputs))
            self._axes[site] = axes
        return self._axes[site]

    @torch.no_grad()
    def site_info(self, site: str) -> SiteInfo:
        """What a site's activations are like."""
        if site not in self._infos:
            self._infos[site] = self._observed(site)
        return self._infos[site]

    def _observed(self, site: str) -> SiteInfo:
        h = self.run(self.example_inputs, [site])[1][site]
        require_finite(h, f"the site {site!r}")
        return SiteInfo(
            positions=h.shape[1],
            width=h.shape[2],
            grid=self.axes(site).grid,
            class_token=self.axes(site).class_token,
            channels=self.axes(site).channels,
            cuts=self.readout(site) is not None,
        )

    @torch.no_grad()
    def shape(self, site: str) -> torch.Size:
        """The shape of a site's activations as the model has them, for the example inputs."""
        if site not in self._shapes:
            self._shapes[site] = self._activation(site, self.example_inputs).shape
        return self._shapes[site]

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """The shape at every site that runs, in the order run."""
        return self.sites.trace(self.example_inputs)

    @cached_property
    def batch_size(self) -> int:
        """How many images to run at once."""
        widest = max(shape.numel() for shape in self.shapes.values()) // len(self.example_inputs)
        least, most = _BATCH_BYTES[self.device.type]
        budget = min(max(sum(weight.nbytes for weight in self.model.parameters()), least), most)
        return max(4, min(budget // (4 * max(widest, 1)), 2048))

    @cached_property
    def fastest_format(self) -> torch.memory_format:
        """A CPU convolves faster with the channels last, but a forward that calls `view` may not
        take that."""
        if self.example_inputs.ndim == 4 and self.device.type == "cpu":
            with tolerating(RuntimeError), torch.no_grad():
                logits = self.logits(self.example_inputs.to(memory_format=torch.channels_last))
                if agree(logits, self.example_logits):
                    return torch.channels_last
        return torch.preserve_format

    @torch.no_grad()
    def readout(self, site: str) -> Readout | None:
        """The rest of the network after a site, or None if a skip connection bypasses the site.

        The earlier layers run on a single stand-in image where the logits show that to be exact.
        """
        self.axes(site)  # A site that cannot be read is refused here.
        ends = first, _ = self.example_inputs[0], self.example_inputs[-1]

        def readout(h: Tensor, one_stand_in: bool, stand_in: Tensor) -> Tensor:
            inputs = stand_in.expand(1 if one_stand_in else len(h), *stand_in.shape)
            return self._rest(site, h, inputs, {})

        def each(h: Tensor, one_stand_in: bool, stand_in: Tensor = first) -> Tensor:
            batches = [h] if site == FEATURES and one_stand_in else self._batches(h)
            return _joined([readout(batch, one_stand_in, stand_in) for batch in batches])

        def is_exact(one_stand_in: bool) -> bool:
            # A choice that bypasses the site, such as a prompt's, may be the same for like images.
            h = self.upto(site)(self.example_inputs)
            with tolerating(RuntimeError, AssertionError, ValueError):
                return all(agree(each(h, one_stand_in, x), self.example_logits) for x in ends)
            return False

        if site not in self._readouts:
            self._readouts[site] = next(filter(is_exact, (True, False)), None)
        one_stand_in = self._readouts[site]
        return None if one_stand_in is None else partial(each, one_stand_in=one_stand_in)

    @cached_property
    def head(self) -> Head | None:
        """The head's weights, if it is affine or cosine."""
        with torch.no_grad():
            readout, features = self.readout(FEATURES), self.upto(FEATURES)(self.example_inputs)
        return (
            extract_head(readout, features) if readout and features.shape[2] <= MAX_WIDTH else None
        )


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@torch.no_grad()
def _checked_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    """The logits of a model that runs, and gives the same finite ones each time."""
    try:
        logits, again = (logits_of(model(inputs)) for _ in range(2))
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"The model fails on inputs of shape {tuple(inputs.shape)} ({type(error).__name__}: "
            f"{error}). {_advice(error)}"
        ) from error
    require_finite(logits.nan_to_num(nan=torch.nan, neginf=0), "its logits")
    if not agree(again, logits):
        raise InputError(
            "The model gives other logits each time, even in evaluation mode. Look for "
            "F.dropout without training=self.training, or for other noise."
        )
    return logits


def _advice(error: Exception) -> str:
    if isinstance(error, TypeError) and "argument" in str(error):
        return "Give its forward's further arguments as `forward_args` under [model]."
    if re.search("size|shape|channel|dimension|height|width", str(error), re.IGNORECASE):
        return "Check the images' `size` and `channels` under [data]."
    return (
        "It must come ready to run. A layer that is None until training starts has to be built in "
        "the factory: for PyCIL, call `update_fc` once for each task."
    )


def require_finite(values: Tensor, where: str) -> None:
    """Refuse NaN and infinite activations."""
    if not values.isfinite().all():
        raise InputError(
            f"The model gives NaN or infinite values at {where}. Check that training did not "
            "diverge, and that the inputs are finite."
        )
