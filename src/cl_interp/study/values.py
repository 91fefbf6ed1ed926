"""The kinds of value in a study file, and what is said when one is wrong."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    StrictInt,
)

from cl_interp.errors import suggest


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _with_slashes(path: str) -> str:
    if any(character < " " for character in path):
        raise ValueError("a backslash in double quotes is an escape, so write paths with /")
    return path.replace("\\", "/")


Lowered, Listed = BeforeValidator(_lowered), BeforeValidator(_listed)
Word = Annotated[str, Lowered]
Location = Annotated[str, AfterValidator(_with_slashes), Field(min_length=1)]
Count = Annotated[int, Field(gt=0)]
Side = Annotated[int, Field(gt=0, le=4096)]
Numbers = Annotated[list[FiniteFloat], Listed, Field(min_length=1)]
Names = Annotated[list[str], Listed]
Value = StrictInt | str
STRICT_KEYS = ConfigDict(extra="forbid", str_strip_whitespace=True)
UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
"""Pydantic's names for that mistake, in a model and in a dataclass."""


class TomlTable(BaseModel):
    """A table of a study file. An unknown key is an error."""

    model_config = STRICT_KEYS | ConfigDict(frozen=True)


def explain(fault: Any, tables: Mapping[str, Any]) -> str:
    """One of pydantic's errors in plain words. The top level is the table named ""."""
    first, *rest = fault["loc"]
    if first in tables and rest and isinstance(rest[0], int):  # One of a list of tables.
        rest = rest[1:]
    table, key = (first, rest[0]) if first in tables and rest else ("", first)
    fields = tables[table].__pydantic_fields__ if table in tables else {}
    where = f" in [{table}]" if table else ""
    if fault["type"] in UNKNOWN_KEY:
        for name, other in tables.items():
            if key in other.__pydantic_fields__:
                home = f"under [{name}]" if name else "at the top of the file, above every [table]"
                return f"Unknown key `{key}`{where}. It belongs {home}."
        return f"Unknown key `{key}`{where}. {suggest(key, fields, 1)}"
    if fault["type"] == "value_error":
        subject = f"[{key}]" if key in tables else f"`{key}`{where}"
        return f"In {subject}, {fault['ctx']['error']}."
    if fault["type"] == "missing" and fault["loc"][-1] == key:
        return f"`{key}` is missing{where}. Give {fields[key].description}."
    found = f"{fault['input']!r:.80}" + (
        " as an entry" if isinstance(fault["loc"][-1], int) else ""
    )
    return f"`{key}`{where} has {found}. It must be {fields[key].description}."
