"""Loading a file's tensors into a model, whatever framework laid them out.

A *key mapping* is a prefix under which the model's names are found, and a head. Each
mapping that fills the whole model is scored on the newest task, and the best is kept.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cl_interp.checkpoints.checkpoint import Loaded
from cl_interp.checkpoints.contents import Contents
from cl_interp.checkpoints.growth import match_members, resize_tensors
from cl_interp.checkpoints.heads import CosineHead, SavedHead, head_path, saved_heads
from cl_interp.checkpoints.hugging_face import current_names, renamed
from cl_interp.checkpoints.mismatches import (
    require_all_used,
    require_complete,
    require_no_surplus,
    require_shapes,
)
from cl_interp.checkpoints.names import (
    count_prefixes,
    grouped_names,
    listing,
    sounds_like_copy,
    splits,
    under,
    without_wrappers,
)
from cl_interp.errors import InputError, suggest
from cl_interp.memory import tolerating
from cl_interp.plugins import error_context

_METHOD_PARTS = re.compile("prompt|adapt|lora|expert|bias_layer|corr")
"""Parts that a method may keep beside its network, and that take part in its predictions."""


@dataclass(frozen=True)
class Filled(Loaded):
    """A filled model, with the names of the file's tensors that it had no place for."""

    ignored: tuple[str, ...] = ()


@dataclass(frozen=True)
class _KeyMapping:
    prefix: str
    head: SavedHead | None = None
    head_path: str = ""

    def saved_name(self, name: str) -> str:
        """What the file calls one of the model's tensors."""
        if self.head is not None and name.startswith(f"{self.head_path}."):
            return self.head.name + name.removeprefix(self.head_path)
        return self.prefix + name

    def __str__(self) -> str:
        body = f"the weights under {self.prefix!r}" if self.prefix else "the unprefixed weights"
        return body + (f" with the head {self.head.name!r}" if self.head else "")


def load_state(
    build: Callable[[], nn.Module],
    contents: Contents,
    task: int,
    prefix: str | None,
    score: Callable[[nn.Module], float],
    ignore: Collection[str] = (),
) -> Filled:
    """A model from `build` in which every tensor is the file's, and notes on what was left out."""
    first = build()
    if names := current_names(first):
        tensors = {renamed(name, names): tensor for name, tensor in contents.tensors.items()}
        contents = replace(contents, tensors=tensors)
    core = _core(first, contents)
    prefixes = _prefixes(first.get_submodule(core), contents, prefix)
    mappings = [r for p in prefixes for r in _key_mappings(first.get_submodule(core), contents, p)]
    filled: dict[int, tuple[nn.Module, set[str]]] = {}
    failures: dict[int, InputError] = {}
    for index, mapping in enumerate(mappings):
        model = build() if index else first
        try:
            filled[index] = model, _fill(model.get_submodule(core), contents, mapping, task)
        except InputError as error:
            failures[index] = error
    # A teacher that fits must not hide damage to the network that it taught.
    if all(sounds_like_copy(mappings[index].prefix) for index in filled):
        live = [index for index in failures if not sounds_like_copy(mappings[index].prefix)]
        if live or not filled:
            raise failures[min(live or failures)]
    scores = {i: _score(model, score) if len(filled) > 1 else 0 for i, (model, _) in filled.items()}
    best = min(filled, key=lambda i: (-scores[i], _preference(mappings[i].prefix)))
    model, used = filled[best]
    require_all_used(_left_over(model.get_submodule(core), contents, mappings[best], used), ignore)
    notes = []
    if len(filled) > 1:
        others = "; ".join(f"{mappings[i]}: {scores[i]:.0%}" for i in filled if i != best)
        notes.append(f"Took {mappings[best]}: {scores[best]:.0%} on the newest task ({others}).")
    elif mappings[best].head is not None:
        notes.append(f"Took {mappings[best]}.")
    if ignored := [name for name in contents.tensors if name not in used]:
        notes.append(f"Ignored {len(ignored)} tensor(s): {grouped_names(ignored, used)}.")
    return Filled(model, tuple(notes), ignored=tuple(ignored))


def _preference(prefix: str) -> tuple[bool, int]:
    return sounds_like_copy(prefix), len(prefix)


def _score(model: nn.Module, score: Callable[[nn.Module], float]) -> float:
    """A model that cannot run comes last. If it is kept, its first use reports why."""
    with tolerating(Exception):
        return float(score(model))
    return 0.0


def _left_over(
    model: nn.Module, contents: Contents, mapping: _KeyMapping, used: set[str]
) -> Iterator[str]:
    """The unused weights of the saved network, without its prefix: not an optimiser's state, a
    counter, or another copy of the network."""
    prefix, copies = mapping.prefix, _other_networks(model, contents, mapping.prefix)
    home = contents.container_of(prefix)
    for name, tensor in contents.tensors.items():
        weight = tensor.is_floating_point() and tensor.ndim and contents.container_of(name) == home
        if weight and name not in used and not name.startswith(copies):
            if name.startswith(prefix):
                yield name.removeprefix(prefix)
            elif _METHOD_PARTS.search(name.lower()):
                yield name.removeprefix(home)


def _core(model: nn.Module, contents: Contents) -> str:
    """The outermost module that holds all of the model's tensors and has names in the file."""
    names = list(model.state_dict())
    if not names:
        raise InputError(f"The model, a {type(model).__name__}, has no weights. Check [model].")
    for start, _ in splits(names[0]):
        inner = without_wrappers([name.removeprefix(start) for name in names])
        if all(x.startswith(start) for x in names) and count_prefixes(inner, contents.tensors):
            return start.removesuffix(".")
    return ""


def _prefixes(model: nn.Module, contents: Contents, named: str | None) -> list[str]:
    """The prefixes under which much of the model is found, the likeliest first."""
    wanted = without_wrappers(model.state_dict())
    counts = count_prefixes(wanted, contents.tensors)
    if not counts:
        raise InputError(
            f"None of the model's tensors ({listing(wanted, 3)}) is in the file, which has "
            f"{listing(contents.tensors, 3)}. Build the network that was trained: `factory` "
            "takes your own class, and `cl-interp inspect` lists the file's layers."
        )
    if named is not None:
        (plain,) = without_wrappers([f"{named.removesuffix('.')}." if named else ""])
        spelt = [p for p in counts if p in {c + plain for c in ("", *contents.containers)}]
        if not spelt:
            raise InputError(
                f"The model's weights are not under the `prefix` {named!r}. "
                f"{suggest(named, dict(counts.most_common(3)))}"
            )
        return sorted(spelt, key=_preference)
    most = max(counts.values())
    likely = [prefix for prefix, count in counts.items() if 2 * count >= most]
    return sorted(likely, key=lambda prefix: (-counts[prefix], _preference(prefix)))


def _key_mappings(model: nn.Module, contents: Contents, prefix: str) -> Iterator[_KeyMapping]:
    """The file as named, and with each other head that could be the live one."""
    path = head_path(model, under(contents.tensors, prefix))
    if path is None:
        yield _KeyMapping(prefix)
        return
    head = model.get_submodule(path)
    own = {f"{prefix}{path}.{name}" for name in head.state_dict()}
    present = own & contents.tensors.keys()
    taken = {prefix + name for name in without_wrappers(model.state_dict())} - own
    copies = _other_networks(model, contents, prefix)
    free = {
        n: x for n, x in contents.tensors.items() if n not in taken and not n.startswith(copies)
    }
    others = []
    for other in saved_heads(free, head.get_parameter("weight").shape[1], prefix):
        is_beside = not other.name.startswith(prefix) and (
            contents.container_of(other.name) == contents.container_of(prefix)
        )
        # A head that is there by name yields only to its own cosine form, or to a head beside
        # the backbone, which would make it the backbone's dead layer.
        is_cosine = present < other.sources and "sigma" in other.tensors and other.sources != own
        if not present or is_cosine or (present == own and is_beside):
            others.append(_KeyMapping(prefix, other, path))
    if present or not others:
        yield _KeyMapping(prefix)
    yield from others


def _other_networks(model: nn.Module, contents: Contents, prefix: str) -> tuple[str, ...]:
    """The branches of the file that hold another copy of the backbone, with heads of their own."""
    state = model.state_dict()
    name, tensor = next((n, state[saved]) for n, saved in without_wrappers(state).items())
    ours = {start for start, _ in splits(prefix)}
    branches = []
    for other in count_prefixes([name], contents.tensors).keys() - {prefix}:
        if not is_lazy(tensor) and contents.tensors[other + name].shape == tensor.shape:
            branches += [start for start, _ in splits(other) if start not in ours][:1]
    return tuple(branches)


def _fill(model: nn.Module, contents: Contents, mapping: _KeyMapping, task: int) -> set[str]:
    """Load one mapping into `model`, and return the file's names for the tensors that it used."""
    prefix, head = mapping.prefix, mapping.head
    tensors = under(contents.tensors, prefix)
    if head is not None:
        tensors = _with_head(model, tensors, mapping, head)
    tensors, pruned = _without_pruning(tensors, model.state_dict())
    match_members(model, tensors, task)
    spelt = without_wrappers(model.state_dict())
    tensors = {spelt.get(name, name): tensor for name, tensor in tensors.items()}
    resize_tensors(model, tensors)
    state = model.state_dict(keep_vars=True)
    # A tensor that the model holds under two names need only be saved under one.
    tied = {id(state[name]): tensors[name] for name in state.keys() & tensors.keys()}
    values = {name: tied[id(x)] for name, x in state.items() if id(x) in tied}
    values |= under(contents.values, prefix) | tensors
    # Older files lack BatchNorm's step count, which changes no output.
    values = {name: x for name, x in state.items() if name.endswith("num_batches_tracked")} | values
    require_complete(state, values, mapping.saved_name)
    require_shapes(state, values, mapping.saved_name)
    require_no_surplus(model, tensors.keys() - state.keys(), mapping.saved_name)
    with error_context("The model's `load_state_dict`"):
        complete = OrderedDict((name, values[name]) for name in state)
        vars(complete).update(vars(state))  # the modules' versions, which some insist on
        model.load_state_dict(complete)
    names = [*without_wrappers(state), *pruned]
    return {*map(mapping.saved_name, names), *(head.sources if head else ())}


def _without_pruning(
    tensors: dict[str, Tensor], wanted: Collection[str]
) -> tuple[dict[str, Tensor], set[str]]:
    """`tensors` with each of `torch.nn.utils.prune`'s weights and masks multiplied out, unless the
    model is pruned too; and the names that this used up."""
    stems = [name.removesuffix("_orig") for name in tensors if name.endswith("_orig")]
    stems = [stem for stem in stems if stem in wanted and f"{stem}_mask" in tensors]
    pruned = {f"{stem}_{part}" for stem in stems for part in ("orig", "mask")}
    plain = {stem: tensors[f"{stem}_orig"] * tensors[f"{stem}_mask"] for stem in stems}
    return {name: x for name, x in tensors.items() if name not in pruned} | plain, pruned


def _with_head(
    model: nn.Module, tensors: dict[str, Tensor], mapping: _KeyMapping, head: SavedHead
) -> dict[str, Tensor]:
    """`tensors` with `head` under the name of the model's head, which is made cosine if need be."""
    path = mapping.head_path
    if type(model.get_submodule(path)) is nn.Linear and head.tensors.keys() == {"weight", "sigma"}:
        model.set_submodule(path, CosineHead(**head.tensors))
    rest = {
        name: tensor
        for name, tensor in tensors.items()
        if mapping.prefix + name not in head.sources and not name.startswith(f"{path}.")
    }
    return rest | {f"{path}.{name}": tensor for name, tensor in head.tensors.items()}
