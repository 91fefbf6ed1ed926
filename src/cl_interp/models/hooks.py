"""Hooks: ways to pass one activation of a running model through a function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cl_interp.models.outputs import replaced, slot_of

Hook = Callable[[Tensor], Tensor]
"""Is given an activation, and returns the one that the model goes on with."""
HookInstaller = Callable[[Hook], list[RemovableHandle]]
"""Installs the torch hooks that apply a hook, and returns their handles."""


@contextmanager
def hooked(hooks: Mapping[Any, tuple[HookInstaller, Hook]]) -> Iterator[None]:
    """Install each hook for the block. These, and no others, are removed on the way out."""
    with ExitStack() as stack:
        for install, hook in hooks.values():
            for handle in install(hook):
                stack.enter_context(handle)
        yield


def _applied(value: Any, hook: Hook) -> Any:
    if isinstance(value, Tensor):
        return hook(value)
    slot = slot_of(value)
    return value if slot is None else replaced(value, slot, hook(value[slot]))


def output_of(module: nn.Module, first: bool = False) -> HookInstaller:
    """What a module returns. A `first` hook runs before any others on it."""
    return lambda hook: [
        module.register_forward_hook(lambda _, __, out: _applied(out, hook), prepend=first)
    ]


def input_of(module: nn.Module, first: bool = False) -> HookInstaller:
    """A module's first tensor argument. A `first` hook runs before any others on it."""

    def install(hook: Hook) -> list[RemovableHandle]:
        def before(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            return (_applied(args, hook), kwargs) if args else (args, _applied(kwargs, hook))

        return [module.register_forward_pre_hook(before, with_kwargs=True, prepend=first)]

    return install


def shared_input_of(modules: list[nn.Module]) -> HookInstaller:
    """The input of several heads. It is edited once, as the first of them receives it."""

    def install(hook: Hook) -> list[RemovableHandle]:
        latest: list[Tensor] = []

        def first(x: Tensor) -> Tensor:
            latest[:] = [hook(x)]
            return latest[0]

        others = (input_of(module)(lambda _: latest[0]) for module in modules[1:])
        return input_of(modules[0])(first) + [handle for handles in others for handle in handles]

    return install


def joined_input_of(modules: list[nn.Module]) -> HookInstaller:
    """The inputs of heads that run one after another, side by side. All are known only when the
    last is reached, so the earlier ones' outputs are then computed again, in place."""

    def install(hook: Hook) -> list[RemovableHandle]:
        calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def keep(module: nn.Module, args: tuple, output: Tensor) -> None:
            calls[module] = args[0], output

        def last(x: Tensor) -> Tensor:
            inputs = [*(calls[module][0] for module in modules[:-1]), x]
            *earlier, own = hook(torch.cat(inputs, 1)).split([h.shape[1] for h in inputs], 1)
            for module, h in zip(modules, earlier, strict=False):
                calls[module][1].copy_(module.forward(h))
            return own

        return [x.register_forward_hook(keep) for x in modules[:-1]] + input_of(modules[-1])(last)

    return install


def one_call(install: HookInstaller, call: int, model: nn.Module) -> HookInstaller:
    """Only the given call, counted from 0, of a module that runs several times in `model`."""

    def chosen(hook: Hook) -> list[RemovableHandle]:
        calls = 0

        def restart(*_: Any) -> None:
            nonlocal calls
            calls = 0

        def counted(x: Tensor) -> Tensor:
            nonlocal calls
            calls += 1
            return hook(x) if calls == call + 1 else x

        return [model.register_forward_pre_hook(restart), *install(counted)]

    return chosen
