"""Taps: ways to pass one activation of a running model through a function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cl_interp.models.outputs import replaced, slot_of

Edit = Callable[[Tensor], Tensor]
Tap = Callable[[Edit], list[RemovableHandle]]
"""Installs the torch hooks that apply an edit, and returns their handles."""


@contextmanager
def tapped(edits: Mapping[Any, tuple[Tap, Edit]]) -> Iterator[None]:
    """Apply each edit at its tap. Our hooks, and no others, are removed on the way out."""
    with ExitStack() as stack:
        for tap, edit in edits.values():
            for handle in tap(edit):
                stack.enter_context(handle)
        yield


def _edited(value: Any, edit: Edit) -> Any:
    if isinstance(value, Tensor):
        return edit(value)
    slot = slot_of(value)
    return value if slot is None else replaced(value, slot, edit(value[slot]))


def output_of(module: nn.Module) -> Tap:
    """What a module returns."""
    return lambda edit: [module.register_forward_hook(lambda _, __, out: _edited(out, edit))]


def input_of(module: nn.Module) -> Tap:
    """A module's first tensor argument."""

    def tap(edit: Edit) -> list[RemovableHandle]:
        def hook(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            return (_edited(args, edit), kwargs) if args else (args, _edited(kwargs, edit))

        return [module.register_forward_pre_hook(hook, with_kwargs=True)]

    return tap


def shared_input_of(modules: list[nn.Module]) -> Tap:
    """The input of several heads. It is edited once, as the first of them receives it."""

    def tap(edit: Edit) -> list[RemovableHandle]:
        latest: list[Tensor] = []

        def first(x: Tensor) -> Tensor:
            latest[:] = [edit(x)]
            return latest[0]

        others = (input_of(module)(lambda _: latest[0]) for module in modules[1:])
        return input_of(modules[0])(first) + [handle for handles in others for handle in handles]

    return tap


def one_call(tap: Tap, call: int, model: nn.Module) -> Tap:
    """Only the given call, counted from 0, of a module that runs several times in `model`."""

    def chosen(edit: Edit) -> list[RemovableHandle]:
        calls = 0

        def restart(*_: Any) -> None:
            nonlocal calls
            calls = 0

        def counted(x: Tensor) -> Tensor:
            nonlocal calls
            calls += 1
            return edit(x) if calls == call + 1 else x

        return [model.register_forward_pre_hook(restart), *tap(counted)]

    return chosen
