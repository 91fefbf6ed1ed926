"""Finding a data set's inputs and labels, and matching the names that a user types."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cl_interp.data.examples import FIELD_NAMES
from cl_interp.data.folders import TRAIN_SPLITS
from cl_interp.data.source import Source
from cl_interp.errors import InputError, suggest


@dataclass(frozen=True)
class Columns:
    """The columns that a study reads."""

    inputs: str
    label: str
    images: bool
    """Whether the inputs are encoded images, rather than arrays of numbers."""

    @classmethod
    def find(
        cls, source: Source, inputs: str | None, label: str | None, of_text: bool = False
    ) -> "Columns":
        """The named columns, or else the only or the usual ones of their kinds."""
        kinds = {name: _kind(feature) for name, feature in source.features.items()}

        def pick(key: str, named: str | None, *wanted: str) -> str:
            if named is not None and kinds.get(source.column(named)) not in wanted:
                raise InputError(f"`{key}` is {named!r}, which holds {source.features[named]}.")
            groups = [[name for name in kinds if kinds[name] == kind] for kind in wanted]
            usual = [x for word in FIELD_NAMES[key] for g in groups for x in g if x.lower() == word]
            found = [named] if named else usual[:1] or next(filter(None, groups), [])
            if len(found) != 1:
                raise InputError(f"{source.name} has the columns {list(kinds)}. Set `{key}`.")
            return found[0]

        if of_text:
            kinds.pop(inputs := _text_column(source, inputs, label))
            return cls(inputs, pick("label", label, "class", "value"), images=False)
        inputs = pick("image", inputs, "image", "array")
        return cls(inputs, pick("label", label, "class", "value"), kinds[inputs] == "image")


def text_columns(source: Source, text: str | None, prompt: str | None) -> tuple[str, str | None]:
    """A language model's column of text, and that of its prompts if it has them."""
    if text is None and prompt is None and {"prompt", "completion"} <= source.features.keys():
        text, prompt = "completion", "prompt"
    return _text_column(source, text, prompt), prompt and _text_column(source, prompt, None)


def _text_column(source: Source, named: str | None, taken: str | None) -> str:
    strings = [
        x for x, kind in source.features.items() if "string" in str(getattr(kind, "dtype", ""))
    ]
    if named is not None and source.column(named) not in strings:
        raise InputError(f"The column {named!r} holds {source.features[named]}, not text.")
    if len(source.features) == 1 and any({";", "\t"} & set(name) for name in strings):
        raise InputError(
            f"{source.name} has the one column {strings[0]!r}. Save it with commas between columns."
        )
    usual = [x for word in FIELD_NAMES["text"] for x in strings if x.lower() == word]
    found = [named] if named else usual[:1] or [x for x in strings if x != taken]
    if len(found) != 1:
        raise InputError(
            f"{source.name} has the columns {list(source.features)}. Name that of the text as "
            "`text`; and, if a language model is to be scored on answers, the questions' as "
            "`prompt`."
        )
    return found[0]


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
        values = {name: _values(split, column) for name, split in source.splits.items()}
        present = {x for rows in values.values() for x in rows} - {None}
        declared = [
            getattr(split.features[column], "names", None) for split in source.splits.values()
        ]
        if all(isinstance(x, str) for x in present) and not any(declared):
            names = dict(enumerate(sorted(present)))
            code_of = {name: code for code, name in names.items()}
        elif all(isinstance(x, int | float) and float(x).is_integer() for x in present):
            code_of = {x: int(x) for x in present}
            names = {int(x): str(int(x)) for x in sorted(present) if x >= 0}
        else:
            raise InputError(f"The {noun} column {column!r} must hold whole numbers or text.")
        codes = {
            split: np.array([code_of.get(x, -1) for x in rows], np.int64)
            for split, rows in values.items()
        }
        if any(declared):
            return cls._named(codes, dict(zip(source.splits, declared, strict=True)), noun)
        return cls(codes, names, noun)

    @classmethod
    def _named(
        cls, codes: dict[str, np.ndarray], declared: dict[str, Any], noun: str
    ) -> "Categories":
        """Each split may number its names in its own way. They get the training split's numbers."""
        ordered = sorted(declared, key=lambda split: split.lower() not in TRAIN_SPLITS)
        names = list(next(declared[split] for split in ordered if declared[split]))
        for split in ordered:
            if declared[split] and declared[split] != names[: len(declared[split])]:
                names += [name for name in declared[split] if name not in names]
                numbers = np.array([*map(names.index, declared[split]), -1])
                codes = codes | {split: numbers[codes[split]]}
        return cls(codes, dict(enumerate(names)), noun)

    def require_one_spelling(self, chosen: Collection[int], by_name: bool) -> None:
        """Refuse names that differ only in case or spacing, unless the study lists each of them."""
        for codes in self._by_name.values():
            letters = all(
                len(self.names[code]) == 1 for code in codes
            )  # "A" and "a" are two classes.
            taken = sum(code in chosen for code in codes)
            if len(codes) > 1 and taken and not letters and (taken < len(codes) or not by_name):
                spellings = list(dict.fromkeys(self.names[code] for code in codes))
                if len(spellings) > 1:
                    raise InputError(
                        f"The data has the {self.noun} names {spellings}. If they are one "
                        f"{self.noun}, spell them alike; if not, list each of them."
                    )

    def code(self, given: int | str) -> int:
        """The number of a category given by its number, or by its name in any case."""
        if isinstance(given, int):
            if given not in self.names:
                span = f"{min(self.names, default=0)} to {max(self.names, default=0)}"
                raise InputError(f"Unknown {self.noun} {given}. The data's run from {span}.")
            if self.names[given] != str(given) and str(given) in self._by_name:
                raise InputError(
                    f"{self.noun.capitalize()} {given} may mean the one named '{given}', or the "
                    f"one numbered {given}, which is named {self.names[given]!r}. Give the names, "
                    "in quotes."
                )
            return given
        found = self._by_name.get(plain_name(given), [])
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
            codes.setdefault(plain_name(name), []).append(code)
        return codes


def _values(split: Any, column: str) -> list[Any]:
    """A column's values. Text loses the spaces around it, and a blank is None."""
    values = split.data.column(column).to_pylist()
    return [x.strip() or None if isinstance(x, str) else x for x in values]


def outputs_by_name(outputs: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """Each class's output, if a model names its outputs as the data names the classes."""
    own, wanted = (list(map(plain_name, names)) for names in (outputs, classes))
    return list(map(own.index, wanted)) if all(own.count(x) == 1 for x in wanted) else None


def plain_name(name: str) -> str:
    """A name without the differences of case and spacing that typing brings."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
