"""Fitting a file's tensors to a model, whatever framework laid them out.

A *reading* of the file is a prefix under which the model's names are found, and a head. Each
reading that fills the whole model is scored on the newest task, and the best is kept.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cl_interp.checkpoints.checkpoint import Loaded
from cl_interp.checkpoints.contents import Contents
from cl_interp.checkpoints.growth import match_members, resize_tensors
from cl_interp.checkpoints.heads import CosineHead, SavedHead, head_path, saved_heads
from cl_interp.checkpoints.misfits import require_complete, require_no_surplus, require_shapes
from cl_interp.checkpoints.names import (
    count_prefixes,
    listing,
    sounds_like_copy,
    splits,
    summarise,
    without_wrappers,
)
from cl_interp.errors import InputError, suggest


@dataclass(frozen=True)
class _Reading:
    prefix: str
    head: SavedHead | None = None
    head_path: str = ""

    def __str__(self) -> str:
        body = f"the weights under {self.prefix!r}" if self.prefix else "the unprefixed weights"
        return body + (f" with the head {self.head.name!r}" if self.head else "")


def fit(
    build: Callable[[], nn.Module],
    contents: Contents,
    task: int,
    prefix: str | None,
    score: Callable[[nn.Module], float],
) -> Loaded:
    """A model from `build` in which every tensor is the file's, and notes on what was left out."""
    first = build()
    core = _core(first, contents)
    prefixes = _prefixes(first.get_submodule(core), contents, prefix)
    readings = [r for p in prefixes for r in _readings(first.get_submodule(core), contents, p)]
    fitted: dict[int, tuple[nn.Module, set[str]]] = {}
    failures: dict[int, InputError] = {}
    for index, reading in enumerate(readings):
        model = build() if index else first
        try:
            fitted[index] = model, _fill(model.get_submodule(core), contents, reading, task)
        except InputError as error:
            failures[index] = error
    # A teacher that fits must not hide damage to the network that it taught.
    if all(sounds_like_copy(readings[index].prefix) for index in fitted):
        live = [index for index in failures if not sounds_like_copy(readings[index].prefix)]
        if live or not fitted:
            raise failures[min(live or failures)]
    scores = _scores({index: model for index, (model, _) in fitted.items()}, score)
    best = min(fitted, key=lambda i: (-scores[i], _preference(readings[i].prefix)))
    model, used = fitted[best]
    notes = []
    if len(fitted) > 1:
        others = "; ".join(f"{readings[i]}: {max(scores[i], 0):.0%}" for i in fitted if i != best)
        notes.append(f"Took {readings[best]}: {scores[best]:.0%} on the newest task ({others}).")
    elif readings[best].head is not None:
        notes.append(f"Took {readings[best]}.")
    if ignored := [name for name in contents.tensors if name not in used]:
        notes.append(f"Ignored {len(ignored)} tensor(s): {summarise(ignored, used)}.")
    return Loaded(model, tuple(notes))


def _preference(prefix: str) -> tuple[bool, int]:
    return sounds_like_copy(prefix), len(prefix)


def _scores(models: dict[int, nn.Module], score: Callable[[nn.Module], float]) -> dict[int, float]:
    """A model that cannot be scored, as when a dead head has too few rows, comes last."""
    if len(models) == 1:
        return dict.fromkeys(models, 0.0)
    scores, errors = {}, []
    for index, model in models.items():
        try:
            scores[index] = float(score(model))
        except (InputError, IndexError) as error:
            scores[index] = -1.0
            errors.append(error)
    if len(errors) == len(models):
        raise errors[0]
    return scores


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


def _readings(model: nn.Module, contents: Contents, prefix: str) -> Iterator[_Reading]:
    """The file as named, and with each other head that could be the live one."""
    path = head_path(model, _under(contents.tensors, prefix))
    if path is None:
        yield _Reading(prefix)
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
            others.append(_Reading(prefix, other, path))
    if present or not others:
        yield _Reading(prefix)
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


def _fill(model: nn.Module, contents: Contents, reading: _Reading, task: int) -> set[str]:
    """Load one reading into `model`, and return the names of the tensors that it used."""
    prefix, head = reading.prefix, reading.head
    tensors, used = _under(contents.tensors, prefix), set()
    if head is not None:
        used |= head.sources
        dropped = {name.removeprefix(prefix) for name in head.sources if name.startswith(prefix)}
        start = f"{reading.head_path}."
        tensors = {n: x for n, x in tensors.items() if n not in dropped and not n.startswith(start)}
        tensors |= {start + name: tensor for name, tensor in head.tensors.items()}
        is_linear = type(model.get_submodule(reading.head_path)) is nn.Linear
        if is_linear and head.tensors.keys() == {"weight", "sigma"}:
            model.set_submodule(reading.head_path, CosineHead(**head.tensors))
    match_members(model, tensors, task)
    spelt = without_wrappers(model.state_dict())
    tensors = {spelt.get(name, name): tensor for name, tensor in tensors.items()}
    resize_tensors(model, tensors)
    state = model.state_dict(keep_vars=True)
    found = _under(contents.values, prefix) | tensors
    # A tensor that the model holds under two names need only be saved under one.
    tied = {id(state[name]): found[name] for name in state if name in tensors}
    values = {
        n: found.get(n, tied.get(id(x))) for n, x in state.items() if n in found or id(x) in tied
    }
    shown = {name: prefix + name for name in [*state, *tensors]}
    if head is not None:
        shown |= {
            name: f"{head.name}.{name.removeprefix(start)}"
            for name in shown
            if name.startswith(start)
        }
    require_complete(state, values, tensors, shown)
    require_shapes(state, values, shown)
    require_no_surplus(model, tensors.keys() - state.keys(), shown)
    try:
        model.load_state_dict(values)
    except Exception as error:
        raise InputError(f"The model's `load_state_dict` failed: {error!s:.400}") from error
    replaced = () if head is None else start
    return used | {prefix + n for n in without_wrappers(state) if not n.startswith(replaced)}


def _under(entries: Mapping[str, Any], prefix: str) -> dict[str, Tensor | Any]:
    return {name[len(prefix) :]: x for name, x in entries.items() if name.startswith(prefix)}
