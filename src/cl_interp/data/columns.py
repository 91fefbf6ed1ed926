"""Finding a data set's inputs and labels, and matching the names that a user types."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cl_interp.data.source import Source
from cl_interp.errors import InputError, suggest

_USUAL = {
    "image": ("image", "img"),
    "label": ("label", "labels", "fine_label", "target", "class", "y"),
}


@dataclass(frozen=True)
class Columns:
    """The columns that a study reads."""

    inputs: str
    label: str
    images: bool
    """Whether the inputs are encoded images, rather than arrays of numbers."""

    @classmethod
    def find(cls, source: Source, inputs: str | None, label: str | None) -> "Columns":
        """The named columns, or else the only or the usual ones of their kinds."""
        kinds = {name: _kind(feature) for name, feature in source.features.items()}

        def pick(key: str, named: str | None, *wanted: str) -> str:
            if named is not None and kinds[source.column(named)] not in wanted:
                raise InputError(f"`{key}` is {named!r}, which holds {source.features[named]}.")
            groups = [[name for name in kinds if kinds[name] == kind] for kind in wanted]
            usual = [x for word in _USUAL[key] for g in groups for x in g if x.lower() == word]
            found = [named] if named else usual[:1] or next(filter(None, groups), [])
            if len(found) != 1:
                raise InputError(f"{source.name} has the columns {list(kinds)}. Set `{key}`.")
            return found[0]

        inputs = pick("image", inputs, "image", "array")
        return cls(inputs, pick("label", label, "class", "value"), kinds[inputs] == "image")


def _kind(feature: Any) -> str:
    import datasets

    if isinstance(feature, datasets.ClassLabel):
        return "class"
    if isinstance(feature, datasets.Value):
        return "image" if "binary" in feature.dtype else "value"
    if isinstance(feature, datasets.Image) or (isinstance(feature, dict) and "bytes" in feature):
        return "image"
    return "array" if hasattr(feature, "feature") or hasattr(feature, "shape") else "other"


@dataclass(frozen=True)
class Categories:
    """A column of classes or domains, as numbers. Text is numbered in alphabetical order."""

    codes: dict[str, np.ndarray]
    """For each split, each row's number; -1 where it has none."""
    names: dict[int, str]
    noun: str

    @classmethod
    def read(cls, source: Source, column: str, noun: str) -> "Categories":
        """Read one column of every split."""
        values = {name: split.data.column(column) for name, split in source.splits.items()}
        present = sorted({x for v in values.values() for x in v.unique().drop_null().to_pylist()})
        if all(isinstance(x, str) for x in present):
            code_of = {x: code for code, x in enumerate(present)}
            names = dict(enumerate(present))
        elif all(isinstance(x, int | float) and float(x).is_integer() for x in present):
            code_of = {x: int(x) for x in present}
            declared = dict(enumerate(getattr(source.features[column], "names", ())))
            names = declared or {int(x): str(int(x)) for x in present if x >= 0}
        else:
            raise InputError(f"The {noun} column {column!r} must hold whole numbers or text.")
        codes = {
            split: np.array([code_of.get(x, -1) for x in rows.to_pylist()], np.int64)
            for split, rows in values.items()
        }
        return cls(codes, names, noun)

    def code(self, given: int | str) -> int:
        """The number of a category given by its number, or by its name in any case."""
        if isinstance(given, int):
            if given not in self.names:
                span = f"{min(self.names, default=0)} to {max(self.names, default=0)}"
                raise InputError(f"Unknown {self.noun} {given}. The data's run from {span}.")
            return given
        found = self._by_name.get(_plain(given), [])
        found = [code for code in found if self.names[code] == given] or found
        if len(found) > 1:
            raise InputError(f"{given!r} names each of {found}. Give the {self.noun} by number.")
        if not found and given.isdecimal():
            return self.code(int(given))
        if not found:
            nearest = suggest(given.lower(), self.names.values())
            raise InputError(f"Unknown {self.noun} {given!r}. {nearest}")
        return found[0]

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        codes: dict[str, list[int]] = {}
        for code, name in self.names.items():
            codes.setdefault(_plain(name), []).append(code)
        return codes


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
