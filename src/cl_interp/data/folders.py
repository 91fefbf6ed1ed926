"""Images in folders named for their classes, numbered as torchvision's `ImageFolder` does.

They are listed afresh each time. `datasets` would cache the listing, and would take a class
named "train" for a split.
"""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from cl_interp.errors import InputError

TRAIN_SPLITS = ("train", "training")
TEST_SPLITS = ("test", "testing", "validation", "val", "valid", "eval", "dev")
_IMAGES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_FURTHER_IMAGES = (".gif",)
"""Those that `ImageFolder` skips. They come last, so that the others keep its row numbers."""
_NOT_DATA = ("__MACOSX", "__pycache__")
_TABLES = (".parquet", ".arrow", "metadata.csv", "metadata.jsonl")


def files_in(root: Path) -> list[str]:
    """Every file below `root` that is not hidden, folder by folder in sorted order."""
    found = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if name[0] != "." and name not in _NOT_DATA]
        for link in (Path(folder, name) for name in subfolders):
            if link.is_symlink() and link.resolve() in _ancestors(link, root):
                raise InputError(f"{link} links to a folder that holds it. Remove the link.")
        found.append((folder, sorted(name for name in names if not name.startswith("."))))
    found.sort(key=lambda entry: Path(entry[0]).parts)
    return [f"{folder}{os.sep}{name}" for folder, names in found for name in names]


def _ancestors(path: Path, root: Path) -> set[Path]:
    inside = [folder.resolve() for folder in path.parents if folder.is_relative_to(root)]
    return {*inside, *(outer for folder in inside for outer in folder.parents)}


def image_folders(root: Path, files: list[str], domains: bool) -> dict[str, Any]:
    """The splits of `[split/][domain/]class/image`; none if tables describe the data instead."""
    import datasets
    import pyarrow as pa

    if any(file.endswith(_TABLES) for file in files):
        return {}
    images = defaultdict(list)
    for file in files:
        if file.lower().endswith(_IMAGES + _FURTHER_IMAGES):
            images[file.rpartition(os.sep)[0]].append(file)
    levels = {folder: Path(folder).relative_to(root).parts for folder in images}
    places = _places(levels, domains)
    if images and not places:
        layout = "domain/class/image" if domains else "class/image"
        raise InputError(f"The images in {root} have no labels. Arrange them as train/{layout}.")
    # The model's outputs follow the training split, whatever other folders a test split has.
    trained = {name for split, _, name in places.values() if split.lower() in TRAIN_SPLITS}
    classes = sorted({x for _, _, x in places.values()}, key=lambda x: (x not in trained, x))
    label_of = {name: label for label, name in enumerate(classes)}
    rows: dict[str, list[tuple]] = defaultdict(list)
    for folder, (split, domain, name) in places.items():
        rows[split] += [({"path": file}, label_of[name], domain) for file in images[folder]]
    for folder in sorted(
        images.keys() - places.keys()
    ):  # They have no class, so no task takes them.
        split = next((part for part in levels[folder] if part in rows), next(iter(rows)))
        rows[split] += [({"path": file}, -1, None) for file in images[folder]]
    for found in rows.values():
        found.sort(key=lambda row: row[1] < 0 or row[0]["path"].lower().endswith(_FURTHER_IMAGES))
    features = datasets.Features(
        image=datasets.Image(),
        label=datasets.ClassLabel(names=classes),
        domain=datasets.Value("string"),
    )
    return {
        split: datasets.Dataset(
            pa.table(list(map(list, zip(*found, strict=True))), schema=features.arrow_schema),
            fingerprint="folders",
        )
        for split, found in rows.items()
    }


def _places(levels: dict[str, tuple[str, ...]], domains: bool) -> dict[str, tuple[str, str, str]]:
    """The split, domain and class of each folder that has them."""
    depths = (0, 1) if domains else (0,)
    split_depth = next((depth for depth in depths if _holds_splits(levels, depth)), None)
    places = {}
    for folder, parts in levels.items():
        rest = list(parts)
        if len(rest) > domains + (split_depth is not None):
            split = "train" if split_depth is None else rest.pop(split_depth)
            places[folder] = (split, rest[0] if domains else "", rest[domains])
    return places


def _holds_splits(levels: dict[str, tuple[str, ...]], depth: int) -> bool:
    """Whether folders at this depth are splits: a class named "train" has no subfolders."""
    names = {parts[depth].lower() for parts in levels.values() if len(parts) > depth}
    parents = {parts[depth].lower() for parts in levels.values() if len(parts) > depth + 1}
    words = {*TRAIN_SPLITS, *TEST_SPLITS}
    return bool(names) and (names <= words or bool(parents & words))
