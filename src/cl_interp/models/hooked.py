"""Any classifier with TransformerLens's hooks: `run_with_cache`, `run_with_hooks`, `hooks()`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from cl_interp.errors import InputError
from cl_interp.models.heads import features_installer, find_head
from cl_interp.models.sites import FEATURES, Sites


class HookedModel(HookedRootModule):
    """Wraps a model without changing it: torch hooks are on it only while the wrapper runs.

    A site is any module's path, "features" (the input of the head, which `head` may name), or,
    in a timm ViT, a TransformerLens name such as "blocks.0.hook_resid_post".
    """

    def __init__(self, model: nn.Module, head: str | None = None) -> None:
        super().__init__()
        self.model, self.head = model, head
        self.training = model.training
        self._head_paths: list[str] | None = None
        self._named: list[str] = []
        # Plain dicts keep the hook points out of the module tree, and so out of state dicts.
        self.hook_dict: dict[str, Any] = {}
        self.mod_dict = self.hook_dict
        for site in [*Sites(model).names, FEATURES]:
            self._point(site)

    def _point(self, site: str) -> HookPoint:
        if site not in self.hook_dict:
            if site != FEATURES:
                Sites(self.model).installer(site)
            self.hook_dict[site] = HookPoint()
            self.hook_dict[site].name = site
        return self.hook_dict[site]

    def _sites(self, inputs: Tensor) -> Sites:
        if self._head_paths is None:
            # The search needs inputs that differ, even when the caller brings a single one.
            examples = inputs[:4] if len(inputs) > 1 else inputs.repeat_interleave(2, 0)
            examples = examples.detach().clone()
            examples[0] = (
                examples[0].flip(-1) // 2 if not examples.is_floating_point() else 0.5 - examples[0]
            )
            self._head_paths = find_head(self.model, examples, self.head)
        return Sites(self.model, features_installer(self.model, self._head_paths))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own output, with every hook applied."""
        points = {site: point for site, point in self.hook_dict.items() if point.has_hooks()}
        sites = self._sites(_first(args, kwargs)) if FEATURES in points else Sites(self.model)
        # The copies keep later in-place operations away from what a hook has seen.
        hooks = {site: lambda x, p=point: p(x.clone()).clone() for site, point in points.items()}
        return sites.run(hooks, *args, optional=frozenset(points) - set(self._named), **kwargs)

    def add_hook(self, name: str | Callable[[str], bool], *args: Any, **kwargs: Any) -> None:
        """Add a hook that stays until `reset_hooks`."""
        if isinstance(name, str):
            self._point(name)
        super().add_hook(name, *args, **kwargs)

    @contextmanager
    def hooks(
        self, fwd_hooks: Sequence = (), bwd_hooks: Sequence = (), *args: Any, **kwargs: Any
    ) -> Iterator["HookedModel"]:
        """Hooks that last for a `with` block. A site that is named must run exactly once."""
        outer = self._named
        named = [site for site, _ in (*fwd_hooks, *bwd_hooks) if isinstance(site, str)]
        for site in named:
            self._point(site)
        self._named = outer + named
        try:
            with super().hooks(list(fwd_hooks), list(bwd_hooks), *args, **kwargs):
                yield self
        finally:
            self._named = outer

    def run_with_cache(
        self, *args: Any, names_filter: Any = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        """The output, and the activations at a site, a list of sites, the sites that a function
        accepts, or by default all of them. A module that runs twice gives `path#0` and `path#1`."""
        if isinstance(names_filter, str):
            names = [names_filter]
        elif isinstance(names_filter, Sequence):
            names = list(names_filter)
        else:
            names = list(filter(names_filter, self._running_sites(_first(args, kwargs))))
        if not names:
            raise InputError("`names_filter` selects no site that runs.")
        for site in names:
            self._point(site)
        return super().run_with_cache(*args, names_filter=names, **kwargs)

    def _running_sites(self, inputs: Tensor) -> list[str]:
        try:
            return list(self._sites(inputs).trace(inputs[:2]))
        except InputError:  # a backbone without a head has every site but "features"
            return [site for site in Sites(self.model).trace(inputs[:2]) if site != FEATURES]


def _first(args: tuple, kwargs: dict) -> Tensor:
    return next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
