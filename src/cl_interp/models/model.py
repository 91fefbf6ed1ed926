"""A classifier as the pipeline sees it: logits, activations at sites, and readouts from them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from jaxtyping import Float
from pydantic import BaseModel
from torch import Tensor, nn

from cl_interp.errors import InputError
from cl_interp.models.axes import Axes, default_axes
from cl_interp.models.heads import agree, features_installer, find_head
from cl_interp.models.hooks import Hook
from cl_interp.models.outputs import logits_of
from cl_interp.models.readouts import Head, Readout, extract_head
from cl_interp.models.sites import FEATURES, Sites
from cl_interp.models.vit_names import BY_HEAD

MAX_WIDTH = 8192
"""The widest site that is studied: several steps take its square in memory and its cube in time."""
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


class _Reached(Exception):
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
        head: str | None = None,
        axes: Mapping[str, Axes] | None = None,
    ) -> None:
        self.model, self._axes = model.eval(), dict(axes or {})
        self.example_inputs = self.placed(example_inputs)
        try:
            with torch.no_grad():
                self.example_logits, again = (
                    logits_of(model(self.example_inputs)) for _ in range(2)
                )
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The model fails on inputs of shape {tuple(example_inputs.shape)} "
                f"({type(error).__name__}: {error}). Its forward must take one batch, so check "
                "the images' `size` and `channels` under [data], and wrap a forward that needs "
                "more arguments."
            ) from error
        require_finite(self.example_logits.nan_to_num(nan=torch.nan, neginf=0), "its logits")
        if not agree(again, self.example_logits):
            raise InputError(
                "The model gives other logits each time, even in evaluation mode. Look for "
                "F.dropout without training=self.training, or for other noise."
            )
        self.head_paths = find_head(model, self.example_inputs, head)
        self.sites = Sites(model, features_installer(model, self.head_paths))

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
        return logits_of(self.sites.run(hooks or {}, self.placed(inputs)))

    def run(self, inputs: Tensor, sites: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and a copy of each site's activations as (image, position, width)."""
        cache: dict[str, Tensor] = {}
        if split := [site for site in sites if site.endswith(BY_HEAD)]:
            raise InputError(
                f"The site {split[0]!r} has an axis of heads, so it is no vector for each token. "
                "Take that block's 'attn.qkv', or 'attn.proj.hook_in' for all heads' z."
            )

        axes = {site: self.axes(site) for site in sites}

        def keep(site: str) -> Hook:
            def hook(x: Tensor) -> Tensor:
                if x.ndim < 2 or len(x) != len(inputs):
                    raise InputError(
                        f"The site {site!r} has shape {tuple(x.shape)} for {len(inputs)} images. "
                        "Choose a site whose first axis is the batch."
                    )
                cache[site] = axes[site].as_positions(x).clone()
                return x

            return hook

        return self.logits(inputs, {site: keep(site) for site in sites}), cache

    def upto(self, site: str) -> Callable[[Tensor], Tensor]:
        """The function from inputs to a site's activations, as (image, position, width)."""

        axes = self.axes(site)

        def activations(inputs: Tensor) -> Tensor:
            found = []

            def stop(x: Tensor) -> Tensor:
                found.append(x)
                raise _Reached

            with suppress(_Reached):
                self.logits(inputs, {site: stop})
            return axes.as_positions(found[0])

        return activations

    def axes(self, site: str) -> Axes:
        """How to read a site's activations."""
        if site not in self._axes:
            self._axes[site] = default_axes(self.shape(site))
        return self._axes[site]

    @torch.no_grad()
    def site_info(self, site: str) -> SiteInfo:
        """What a site's activations are like."""
        h = self.run(self.example_inputs, [site])[1][site]
        require_finite(h, f"the site {site!r}")
        return SiteInfo(
            positions=h.shape[1],
            width=h.shape[2],
            grid=self.axes(site).grid,
            cuts=self.readout(site) is not None,
        )

    @torch.no_grad()
    def shape(self, site: str) -> torch.Size:
        """The shape of a site's activations as the model has them, for the example inputs."""
        shapes = []

        def note(x: Tensor) -> Tensor:
            shapes.append(x.shape)
            return x

        self.logits(self.example_inputs, {site: note})
        return shapes[0]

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
            with suppress(RuntimeError), torch.no_grad():
                logits = self.logits(self.example_inputs.to(memory_format=torch.channels_last))
                if agree(logits, self.example_logits):
                    return torch.channels_last
        return torch.preserve_format

    @torch.no_grad()
    def readout(self, site: str) -> Readout | None:
        """The rest of the network after a site, or None if a skip connection bypasses the site.

        The earlier layers run on a single stand-in image where the logits show that to be exact.
        """
        shape, axes = self.shape(site), self.axes(site)

        def patched(stand_ins: Callable[[int], int]) -> Readout:
            def readout(h: Tensor) -> Tensor:
                h = axes.from_positions(self.placed(h), shape).clone()
                inputs = self.example_inputs[:1].expand(
                    stand_ins(len(h)), *self.example_inputs.shape[1:]
                )
                return self.logits(inputs.contiguous(), {site: lambda _: h})

            return readout

        activations = self.upto(site)(self.example_inputs)
        for readout in (patched(lambda _: 1), patched(lambda images: images)):
            with suppress(RuntimeError, AssertionError):
                if agree(readout(activations), self.example_logits):
                    return readout
        return None

    @cached_property
    def head(self) -> Head | None:
        """The head's weights, if it is affine or cosine."""
        with torch.no_grad():
            readout, features = self.readout(FEATURES), self.upto(FEATURES)(self.example_inputs)
        return (
            extract_head(readout, features) if readout and features.shape[2] <= MAX_WIDTH else None
        )


def require_finite(values: Tensor, where: str) -> None:
    """Refuse NaN and infinite activations."""
    if not values.isfinite().all():
        raise InputError(
            f"The model gives NaN or infinite values at {where}. Check that training did not "
            "diverge, and that the inputs are finite."
        )
