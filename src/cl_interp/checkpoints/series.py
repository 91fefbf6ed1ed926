"""Finding a study's checkpoints on disk, and putting them in order."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from natsort import natsorted

from cl_interp.checkpoints.hugging_face import with_weights
from cl_interp.checkpoints.names import listing
from cl_interp.errors import InputError, suggest

_TURN_SAVING_ON = (
    "Most frameworks save nothing unless asked: pass `--savecheck task` to Mammoth or "
    "`--save-models` to FACIL; in PyCIL, save `model._network.state_dict()` after each task."
)
_UNNUMBERED = re.compile(r"(?<![a-z])(last|latest|best|final|joint)\D*$")


def find_checkpoint(name: str, folder: Path) -> Path:
    """The file or folder of one checkpoint."""
    path = folder / Path(name).expanduser()
    if not path.exists():
        nearest = suggest(path.name, (other.name for other in path.parent.glob("*")), 1)
        raise InputError(f"The checkpoint {path} does not exist. {nearest or _TURN_SAVING_ON}")
    return with_weights(path)


def find_series(
    given: str | list[str], folder: Path, count: int, initial: Path | None
) -> tuple[Path, ...]:
    """One checkpoint for each of `count` tasks, from a list or a glob."""
    if isinstance(given, list) and not (len(given) == 1 and "*" in given[0]):
        paths = [find_checkpoint(name, folder) for name in given]
    else:
        pattern = given if isinstance(given, str) else given[0]
        paths = [path for path in _matches(pattern, folder) if with_weights(path) != initial]
        if len(numbered := [p for p in paths if not _UNNUMBERED.search(p.name.lower())]) == count:
            paths = numbered
        paths = in_order(paths) if len(paths) == count else natsorted(paths)
    if len(paths) != count:
        raise InputError(
            f"There are {len(paths)} checkpoints for {count} tasks "
            f"({listing([path.name for path in paths], 8)}). Give one for each task; name a "
            "checkpoint from before the first task as `initial`."
        )
    return tuple(map(with_weights, paths))


def find_steps(pattern: str, folder: Path) -> dict[int, Path]:
    """The checkpoints that a glob matches, by step: the last number in their paths that differs."""
    paths = natsorted(_matches(pattern, folder))
    backwards = [
        [int(x) for x in re.findall(r"\d+", str(path.with_suffix("")))][::-1] for path in paths
    ]
    for steps in zip(*backwards, strict=False):
        if len(set(steps)) == len(paths):
            return dict(zip(steps, map(with_weights, paths), strict=True))
    raise InputError(f"The names {listing([path.name for path in paths])} do not number the steps.")


def _matches(pattern: str, folder: Path) -> list[Path]:
    expanded = str(Path(pattern).expanduser())
    # Square brackets are far more often part of a folder's name than a set of characters.
    for reading in (expanded.replace("[", "[[]"), expanded):
        if found := glob.glob(reading, root_dir=folder, recursive=True):  # noqa: PTH207
            return [folder / name for name in found]
    raise InputError(f"No checkpoint matches {pattern!r} in {folder}. {_TURN_SAVING_ON}")


def in_order(paths: Sequence[Path]) -> list[Path]:
    """Sorted by the number that counts the tasks, whatever other numbers the names hold."""
    paths = natsorted(paths, key=str)
    numbers = [[int(x) for x in re.findall(r"\d+", str(path))] for path in paths]
    columns = [c for c in zip(*numbers, strict=False) if len(set(c)) == len(paths)]
    counting = [c for c in columns if max(c) - min(c) == len(paths) - 1] or columns
    orders = {tuple(sorted(range(len(paths)), key=column.__getitem__)) for column in counting}
    if len(paths) == 1:
        return paths
    if not orders or (len(orders) > 1 and tuple(range(len(paths))) not in orders):
        raise InputError(
            f"The names {listing([path.name for path in paths])} do not number the tasks. List "
            "the checkpoints in the order of training."
        )
    return [paths[place] for place in min(orders)]
