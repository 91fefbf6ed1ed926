"""Sites: the names of a model's activations, and their shapes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cl_interp.errors import InputError, suggest
from cl_interp.models.taps import Edit, Tap, input_of, one_call, output_of, tapped
from cl_interp.models.vit_names import vit_taps

FEATURES = "features"


class Sites:
    """A site is a module's path, for its output; `path.hook_in` or `path.hook_out`; a
    TransformerLens name in a ViT; or "features", the head's input. `site#1` is its second call."""

    def __init__(self, model: nn.Module, features: Tap | None = None) -> None:
        self.model, self.features = model, features

    @cached_property
    def names(self) -> list[str]:
        """Every module path and alias."""
        paths = (path for path, _ in self.model.named_modules() if path)
        return list(dict.fromkeys([*paths, *self._aliases]))

    @cached_property
    def _aliases(self) -> dict[str, Tap]:
        return vit_taps(self.model) | ({FEATURES: self.features} if self.features else {})

    def tap(self, site: str) -> Tap:
        """The tap that a name stands for."""
        name, _, call = site.partition("#")
        if call.isdecimal():
            return one_call(self.tap(name), int(call), self.model)
        if site in self._aliases:
            return self._aliases[site]
        path = site.removesuffix(".hook_in").removesuffix(".hook_out")
        try:
            module = self.model.get_submodule(path or "?")
        except AttributeError:
            raise InputError(
                f"The model has no site {site!r}. {suggest(site, self.names)}"
            ) from None
        return input_of(module) if site.endswith(".hook_in") else output_of(module)

    def run(
        self,
        edits: Mapping[str, Edit],
        *args: Any,
        optional: frozenset = frozenset(),
        **kwargs: Any,
    ) -> Any:
        """Run the model with an edit at each site. All but the `optional` ones must fire."""
        fired: Counter[str] = Counter()

        def once(site: str) -> Edit:
            def edit(x: Tensor) -> Tensor:
                fired[site] += 1
                if fired[site] > 1:
                    raise InputError(
                        f"The site {site!r} runs more than once in a forward pass. Choose a call: "
                        f"'{site}#0' is the first and '{site}#1' the second."
                    )
                return edits[site](x)

            return edit

        with tapped({site: (self.tap(site), once(site)) for site in edits}):
            output = self.model(*args, **kwargs)
        if silent := [site for site in edits if site not in fired and site not in optional]:
            live = suggest(silent[0], self.trace(*args, **kwargs))
            raise InputError(f"The site {silent[0]!r} never runs in a forward pass. {live}")
        return output

    def trace(self, *args: Any, **kwargs: Any) -> dict[str, torch.Size]:
        """The shape at every site that runs, in the order run. The model is left as it was."""
        calls: list[tuple[str, torch.Size]] = []

        def note(name: str) -> Edit:
            def edit(x: Tensor) -> Tensor:
                calls.append((name, x.shape))
                return x

            return edit

        with evaluating(self.model), torch.no_grad():  # noqa: SIM117
            with tapped({name: (self.tap(name), note(name)) for name in self.names}):
                self.model(*args, **kwargs)
        total, seen = Counter(name for name, _ in calls), Counter[str]()
        shapes = {}
        for name, shape in calls:
            shapes[name if total[name] == 1 else f"{name}#{seen[name]}"] = shape
            seen[name] += 1
        return shapes


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with each module's own flag put back afterwards."""
    flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, flag in flags:
            module.training = flag


def _channels_first(shape: torch.Size) -> bool:
    # A square map followed by another size is channels-last, as in Swin.
    return len(shape) == 4 and not shape[1] == shape[2] != shape[3]


def as_positions(activation: Tensor) -> Float[Tensor, "image position width"]:
    """A vector, a sequence of tokens or a convolutional map, in one layout."""
    if _channels_first(activation.shape):
        return activation.flatten(2).mT
    return activation.reshape(len(activation), -1, activation.shape[-1])


def from_positions(positions: Float[Tensor, "image position width"], shape: torch.Size) -> Tensor:
    """The inverse of `as_positions`, for a site whose activations have this shape."""
    return (positions.mT if _channels_first(shape) else positions).reshape(-1, *shape[1:])


def grid_of(shape: torch.Size) -> tuple[int, int] | None:
    """The rows and columns of the image that a site's last positions cover."""
    if len(shape) == 4:
        return (shape[2], shape[3]) if _channels_first(shape) else (shape[1], shape[2])
    side = int(shape[1] ** 0.5)
    return (side, side) if len(shape) == 3 and side > 1 else None
