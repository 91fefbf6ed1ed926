"""What `cl-interp inspect` prints: a draft study file, under comments on what the files hold."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from natsort import natsorted
from torch import Tensor

from cl_interp.checkpoints.contents import Contents, read_contents
from cl_interp.checkpoints.draft import draft, likely_head
from cl_interp.checkpoints.mammoth import classes_seen
from cl_interp.checkpoints.names import listing, sounds_like_copy, splits
from cl_interp.checkpoints.series import find_checkpoint, in_order
from cl_interp.errors import InputError

_SHOWN = 40


def describe(paths: Sequence[Path], folder: Path = Path()) -> str:
    """The files' contents, what changed between them, and a draft study to be saved in `folder`.
    All of it is TOML."""
    if not paths:
        raise InputError("Name at least one checkpoint.")
    paths = [find_checkpoint(str(path), Path()) for path in paths]
    with suppress(InputError):
        paths = in_order(paths)
    files, changes, outputs, seen = [], [], [], []
    before = None
    for index, path in enumerate(paths):
        contents = read_contents(path)
        head = likely_head(contents.tensors)
        outputs.append(len(head.tensors["weight"]) if head else None)
        seen.append(classes_seen(contents))
        found = f"; likely head `{head.name}`, {_shape(head.tensors['weight'])}" if head else ""
        files.append(f"  {path}: {_size(contents.tensors)}{found}")
        if before is not None:
            changes += [f"  {paths[index - 1].name} -> {path.name}", *_changes(before, contents)]
        before = contents
    lines = ["Checkpoints", *files, "", f"Inside {paths[-1].name}", *_inventory(contents)]
    if changes:
        lines += ["", "Weights that changed, by the size of the change relative to the weights"]
    comments = [f"# {_printable(line)}".rstrip() for line in [*lines, *changes]]
    return "\n".join([*comments, "", draft(paths, contents, outputs, seen, folder)])


def _inventory(contents: Contents) -> Iterator[str]:
    parts = _parts(contents)
    for part, tensors in list(parts.items())[:_SHOWN]:
        largest = max(tensors, key=lambda name: tensors[name].numel())
        name, shape = largest.removeprefix(f"{part}."), _shape(tensors[largest])
        yield f"  {part}: " + (
            shape if name == part else f"{_size(tensors)}; {name:.60} is {shape}"
        )
    if len(parts) > _SHOWN:
        yield f"  and {len(parts) - _SHOWN} more parts"
    settings = [
        f"{name} = {value!r:.60}"
        for name, value in contents.values.items()
        if isinstance(value, str | int | float) and name.count(".") < 2 and "sched" not in name
    ]
    for start in range(0, min(len(settings), _SHOWN), 4):
        yield f"  {', '.join(settings[start : start + 4])}"


def _changes(before: Contents, after: Contents) -> Iterator[str]:
    old = before.tensors
    kinds: dict[str, list[str]] = defaultdict(list)
    for part, tensors in _parts(after).items():
        if sounds_like_copy(part):
            continue
        kept = [name for name in tensors if name in old and old[name].shape == tensors[name].shape]
        reshaped = [name for name in tensors if name in old and name not in kept]
        added = [name for name in tensors if name not in old]
        kinds["reshaped"] += [f"{x} {_shape(old[x])} -> {_shape(tensors[x])}" for x in reshaped]
        kinds["new"] += [part] if len(added) == len(tensors) else added
        weights = [x for x in kept if tensors[x].is_floating_point() and "running_" not in x]
        moved = math.hypot(*(float((tensors[x].float() - old[x].float()).norm()) for x in weights))
        if moved:
            size = math.hypot(*(float(old[x].float().norm()) for x in weights))
            kinds["changed"].append(f"{part} {100 * moved / size:.3g}%" if size else part)
        elif any(not tensors[name].equal(old[name]) for name in kept):
            kinds["statistics only"].append(part)
        elif len(kept) == len(tensors):
            kinds["unchanged"].append(part)
    kinds["gone"] = [name for name in old if name not in after.tensors]
    for kind in ("changed", "statistics only", "unchanged", "reshaped", "new", "gone"):
        if kinds[kind]:
            yield f"    {kind}: {listing(kinds[kind], _SHOWN)}"


def _parts(contents: Contents) -> dict[str, dict[str, Tensor]]:
    """The tensors by part: the outermost module that has under half of the network's."""
    names = natsorted(contents.tensors)
    sizes = Counter(start for name in names for start, _ in splits(name))
    live = sum(not sounds_like_copy(name) for name in names)
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in names:
        starts = (start for start, _ in splits(name) if start)
        small = (s[:-1] for s in starts if sizes[s] < max(live / 2, 3) or sounds_like_copy(s))
        parts[next(small, name)][name] = contents.tensors[name]
    return parts


def _size(tensors: Mapping[str, Tensor]) -> str:
    values = sum(tensor.numel() for tensor in tensors.values())
    counts = {"tensor": len(tensors), "value": values}
    return ", ".join(f"1 {noun}" if n == 1 else f"{n:,} {noun}s" for noun, n in counts.items())


def _shape(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape)) or "a scalar"


def _printable(text: str) -> str:
    """Names in a file must not end a comment, or control a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
