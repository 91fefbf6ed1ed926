"""Sites: the names of a model's activations, and their shapes."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from cl_interp.errors import InputError, suggest
from cl_interp.models.hooks import Hook, HookInstaller, hooked, input_of, one_call, output_of
from cl_interp.models.running import evaluating
from cl_interp.models.text_names import reads_text, text_installers
from cl_interp.models.vit_names import vit_installers

FEATURES = "features"


class Sites:
    """A site is a module's path, for its output; `path.hook_in` or `path.hook_out`; a
    TransformerLens name in a ViT or a text model; or "features", the head's input. `site#1` is its
    second call."""

    def __init__(self, model: nn.Module, features: HookInstaller | None = None) -> None:
        self.model, self.features = model, features

    @cached_property
    def names(self) -> list[str]:
        """Every module path and alias."""
        paths = (path for path, _ in self.model.named_modules() if path)
        return list(dict.fromkeys([*paths, *self._aliases]))

    @cached_property
    def _aliases(self) -> dict[str, HookInstaller]:
        names = (text_installers if reads_text(self.model) else vit_installers)(self.model)
        return names | ({FEATURES: self.features} if self.features else {})

    def installer(self, site: str) -> HookInstaller:
        """The function that installs a hook at a site."""
        name, _, call = site.partition("#")
        if call.isdecimal():
            return one_call(self.installer(name), int(call), self.model)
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
        hooks: Mapping[str, Hook],
        *args: Any,
        optional: frozenset = frozenset(),
        **kwargs: Any,
    ) -> Any:
        """Run the model with a hook at each site. All but the `optional` ones must fire."""
        fired: Counter[str] = Counter()

        def once(site: str) -> Hook:
            def hook(x: Tensor) -> Tensor:
                fired[site] += 1
                if fired[site] > 1:
                    raise InputError(
                        f"The site {site!r} runs more than once in a forward pass. Choose a call: "
                        f"'{site}#0' is the first and '{site}#1' the second."
                    )
                return hooks[site](x)

            return hook

        with hooked({site: (self.installer(site), once(site)) for site in hooks}):
            output = self.model(*args, **kwargs)
        if silent := [site for site in hooks if site not in fired and site not in optional]:
            live = suggest(silent[0], self.trace(*args, **kwargs))
            raise InputError(f"The site {silent[0]!r} never runs in a forward pass. {live}")
        return output

    def trace(self, *args: Any, **kwargs: Any) -> dict[str, torch.Size]:
        """The shape at every site that runs, in the order run. The model is left as it was."""
        calls: list[tuple[str, torch.Size]] = []

        def note(name: str) -> Hook:
            def hook(x: Tensor) -> Tensor:
                calls.append((name, x.shape))
                return x

            return hook

        with evaluating(self.model), torch.no_grad():  # noqa: SIM117
            with hooked({name: (self.installer(name), note(name)) for name in self.names}):
                self.model(*args, **kwargs)
        total, seen = Counter(name for name, _ in calls), Counter[str]()
        shapes = {}
        for name, shape in calls:
            shapes[name if total[name] == 1 else f"{name}#{seen[name]}"] = shape
            seen[name] += 1
        return shapes
