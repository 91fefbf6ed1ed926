"""Any classifier with TransformerLens's hooks: `run_with_cache`, `run_with_hooks`, `hooks()`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import Slice

from cl_interp.errors import InputError
from cl_interp.models.heads import features_installer, find_head
from cl_interp.models.hooks import HookInstaller, hooked, input_of, output_of
from cl_interp.models.running import uncompiled, unwrapped
from cl_interp.models.sites import FEATURES, Sites
from cl_interp.models.vit_names import BY_HEAD


class _Stopped(Exception):
    """Ends a forward pass, and carries the activation at which it ended."""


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

    def forward(self, *args: Any, stop_at_layer: int | None = None, **kwargs: Any) -> Any:
        """The model's own output, with every hook applied; or, with `stop_at_layer`, the residual
        stream as it enters that block."""
        points = {site: point for site, point in self.hook_dict.items() if point.has_hooks()}
        # The copies keep later in-place operations away from what a hook has seen.
        hooks = {site: lambda x, p=point: p(x.clone()).clone() for site, point in points.items()}
        with uncompiled(), ExitStack() as stack:
            sites = self._sites(_first(args, kwargs)) if FEATURES in points else Sites(self.model)
            if stop_at_layer is not None:
                stack.enter_context(hooked({"stop": (self._entry_of(stop_at_layer), _stop)}))
            try:
                return sites.run(
                    hooks, *args, optional=frozenset(points) - set(self._named), **kwargs
                )
            except _Stopped as stopped:
                return stopped.args[0]

    def _entry_of(self, layer: int) -> HookInstaller:
        blocks = getattr(unwrapped(self.model), "blocks", ())
        if not isinstance(blocks, nn.Sequential | nn.ModuleList) or abs(layer) > len(blocks):
            raise InputError(
                f"`stop_at_layer` is {layer}, but the model has no such layer in `blocks`."
            )
        if layer < len(blocks):
            return input_of(blocks[layer])
        return output_of(blocks if isinstance(blocks, nn.Sequential) else blocks[-1])

    def add_caching_hooks(self, names_filter: Any = None, *args: Any, **kwargs: Any) -> dict:
        """Fill the dict that is returned on every later call, until `reset_hooks`."""
        for site in [names_filter] if isinstance(names_filter, str) else _listed(names_filter):
            self._point(site)
        return super().add_caching_hooks(names_filter, *args, **kwargs)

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
        self,
        *args: Any,
        names_filter: Any = None,
        pos_slice: Any = None,
        incl_bwd: bool = False,
        loss: Callable[[Any], Tensor] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """The output, and the activations at a site, a list of sites, the sites that a function
        accepts, or by default all of them. A module that runs twice gives `path#0` and `path#1`.

        `pos_slice` cuts the sites that are sequences of tokens. `incl_bwd` adds `<site>_grad`: the
        gradient of the output or, if that is not one number, of `loss(output)`.
        """
        if isinstance(names_filter, str):
            names = [names_filter]
        elif isinstance(names_filter, Sequence):
            names = list(names_filter)
        else:
            with uncompiled():
                names = list(filter(names_filter, self._running_sites(_first(args, kwargs))))
        if not names:
            raise InputError("`names_filter` selects no site that runs.")
        for site in names:
            self._point(site)
        options = {
            name: kwargs.pop(name) for name in ("device", "remove_batch_dim") if name in kwargs
        }
        ends = {
            name: kwargs.pop(name)
            for name in ("reset_hooks_end", "clear_contexts")
            if name in kwargs
        }
        cache, forward, backward = self.get_caching_hooks(names, incl_bwd, options.get("device"))
        with self.hooks(forward, backward, **ends):
            output = self(*args, **kwargs)
            if incl_bwd:
                _one_number(output if loss is None else loss(output)).backward()
        for name, x in cache.items():
            if (axis := _token_axis(name.removesuffix("_grad"), x)) is not None:
                x = Slice.unwrap(pos_slice).apply(x, dim=axis)
            cache[name] = _without_batch(x) if options.get("remove_batch_dim") else x
        return output, cache

    def _running_sites(self, inputs: Tensor) -> list[str]:
        try:
            return list(self._sites(inputs).trace(inputs[:2]))
        except InputError:  # a backbone without a head has every site but "features"
            return [site for site in Sites(self.model).trace(inputs[:2]) if site != FEATURES]


def _stop(activation: Tensor) -> Tensor:
    raise _Stopped(activation)


def _listed(names_filter: Any) -> Sequence[str]:
    return names_filter if isinstance(names_filter, Sequence) else ()


def _one_number(output: Any) -> Tensor:
    if not isinstance(output, Tensor) or output.numel() != 1:
        raise InputError(
            "`incl_bwd` needs one number to differentiate, and a classifier returns many. Add "
            "`loss=`, a function of its output, such as `lambda logits: logits[:, 3].sum()`."
        )
    return output


def _token_axis(site: str, activation: Tensor) -> int | None:
    """The axis of positions, as TransformerLens has it; None for a vector or a map."""
    if site.endswith("hook_pattern"):
        return 2
    return 1 if activation.ndim == 3 or site.endswith(BY_HEAD) else None


def _without_batch(activation: Tensor) -> Tensor:
    if len(activation) != 1:
        raise InputError(f"`remove_batch_dim` needs a batch of one, not of {len(activation)}.")
    return activation[0]


def _first(args: tuple, kwargs: dict) -> Tensor:
    return next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
