"""Opening a data source: a hub name, a folder of data files, or folders of images."""

import csv
import glob
import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_interp.data.folders import TEST_SPLITS, TRAIN_SPLITS, files_in, image_folders
from cl_interp.errors import InputError, suggest
from cl_interp.keys import key_of

_FORMATS = {
    ".arrow": "arrow",
    ".jsonl": "json",
    ".json": "json",
    ".txt": "text",
    ".md": "text",
    ".csv": "csv",
}


@dataclass(frozen=True)
class Source:
    """The splits of a data set, each a `datasets.Dataset`."""

    name: str
    splits: dict[str, Any]

    @property
    def features(self) -> dict[str, Any]:
        """The type of each column."""
        return next(iter(self.splits.values())).features

    def column(self, name: str) -> str:
        """`name`, if there is such a column."""
        if name not in self.features:
            raise InputError(f"{self.name} has no column {name!r}. {suggest(name, self.features)}")
        return name

    def train_split(self, named: str | None) -> str:
        """The name of the training split."""
        if named is not None:
            return self._split(named)
        found = [name for name in self.splits if name.lower() in TRAIN_SPLITS] or list(self.splits)
        if len(found) > 1:
            raise InputError(f"{self.name} has the splits {found}. Name one as `train_split`.")
        return found[0]

    def test_split(self, named: str | None, train: str, label: str | None) -> str | None:
        """The name of the test split, or else of a validation split, if one has labels."""
        if named is not None:
            return self._split(named)
        for name in (x for word in TEST_SPLITS for x in self.splits if x.lower() == word):
            labels = label and self.splits[name].data.column(label).drop_null().unique().to_pylist()
            if name != train and labels not in ([], [-1]):
                return name
        return None

    def _split(self, name: str) -> str:
        if name not in self.splits:
            raise InputError(f"{self.name} has no split {name!r}. {suggest(name, self.splits)}")
        return name


def open_source(source: str, folder: Path, config: str | None, domains: bool) -> Source:
    """Open `source`. With `domains`, image folders have a level of domains above the classes."""
    path = folder / Path(source).expanduser()
    local = path.exists()
    in_a_folder = path.parent != folder and path.parent.is_dir()
    if not local and (in_a_folder or source.startswith((".", "/", "~")) or Path(source).exists()):
        raise InputError(
            f"The `source` {path} does not exist. A study file's paths are relative to that file."
        )
    try:
        splits = _local(path, config, domains) if local else _from_hub(source, config)
    except InputError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        reason = textwrap.shorten(f"{type(cause).__name__}: {cause}", 180)
        what = path if local else f"{source!r} is no folder here ({path}), and as a hub name it"
        unpack = " Unpack its archives." if local and any(path.glob("*.zip")) else ""
        raise InputError(
            f"The `source` {what} cannot be read ({reason}).{unpack} Give "
            "a hub name; parquet, JSON Lines or UTF-8 text files; or a folder with a subfolder "
            "for each class."
        ) from error
    return Source(source, {str(name): split for name, split in splits.items()})


def short_name(source: str, folder: Path) -> str:
    """A hub's name as it is, and a path by its last part."""
    path = folder / Path(source).expanduser()
    return path.resolve().name if path.exists() else source


def _from_hub(name: str, config: str | None) -> dict[str, Any]:
    import datasets

    return datasets.load_dataset(name, config)


def _local(path: Path, config: str | None, domains: bool) -> dict[str, Any]:
    import datasets

    if (path / "dataset_dict.json").is_file():
        return datasets.load_from_disk(str(path))
    if (path / "state.json").is_file():
        return {"train": datasets.load_from_disk(str(path))}
    files = files_in(path) if path.is_dir() else [str(path)]
    if not any(Path(file).stat().st_size for file in files):
        raise InputError(f"The `source` {path} is empty.")
    if path.is_dir() and (splits := image_folders(path, files, domains)):
        return splits
    for file in files:
        if file.endswith(f"{os.sep}metadata.csv"):
            _require_header(Path(file))
    # `datasets` trusts modification times, which a copy can preserve; change times it cannot.
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in map(os.stat, files)]
    cache = str(Path(datasets.config.HF_DATASETS_CACHE, "cl-interp", key_of(files, stamps)))
    options = {"cache_dir": cache}
    if all(_FORMATS.get(Path(file).suffix.lower()) == "text" for file in files):
        options["encoding"] = "utf-8-sig"
    if path.is_dir():
        return datasets.load_dataset(str(path), config, **options)
    kind = _FORMATS.get(path.suffix.lower(), "parquet")
    return datasets.load_dataset(kind, data_files=glob.escape(str(path)), **options)


def _require_header(file: Path) -> None:
    """`datasets` would refuse such a table too, without naming the file or the cause."""
    with file.open(encoding="utf-8-sig", errors="replace", newline="") as lines:
        header = next(csv.reader(lines), [])
    if not any(re.fullmatch(r"(\w+_)?file_names?", name) for name in header):
        raise InputError(
            f"{file} has the columns {header!s:.200}. Save it as UTF-8 with commas between the "
            "columns, and name that of the images `file_name`, in lower case and with no spaces."
        )
