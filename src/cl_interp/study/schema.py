"""The keys of a study file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt, ValidationError, model_validator

from cl_interp.errors import InputError
from cl_interp.study.dictionary import DictionarySettings
from cl_interp.study.values import (
    Count,
    Listed,
    Location,
    Lowered,
    Names,
    Numbers,
    Side,
    Table,
    Value,
    Word,
    explain,
)


class ModelTable(Table):
    """`[model]`: how to build the network. Hugging Face folders need none of it."""

    timm: str | None = Field(None, description='a timm name, such as "resnet18"')
    hf: Location | None = Field(None, description="a hub name or a folder")
    factory: Location | None = Field(None, description='"file.py:name"')
    args: dict[str, Any] = Field({}, description="a table, such as { num_classes = 10 }")
    head: str | None = Field(None, description="a module's path")
    prefix: str | None = Field(None, description='a string, such as "net."')
    outputs: Word | list[int] = Field("learned", description='"learned", "labels" or a list')

    @model_validator(mode="after")
    def _one_kind(self) -> "ModelTable":
        if sum(kind is not None for kind in (self.timm, self.hf, self.factory)) > 1:
            raise ValueError("give only one of `timm`, `hf` and `factory`")
        return self


class DataTable(Table):
    """`[data]`: where the examples are, which to take, and how to prepare them."""

    source: Location = Field(description="a hub name, or a folder of parquet files or images")
    config: str | None = Field(None, description="the name of a configuration of the data set")
    image: str | None = Field(None, description="a column's name")
    label: str | None = Field(None, description="a column's name")
    train_split: str | None = Field(None, description="a split's name")
    test_split: str | None = Field(None, description="a split's name")
    holdout: float | None = Field(None, gt=0, lt=1, description="a fraction between 0 and 1")
    samples_per_task: Count | None = Field(None, description="a whole number above 0")
    test_samples_per_task: Count | None = Field(None, description="a whole number above 0")
    domain: str | None = Field(None, description="a column's name")
    domains: list[Annotated[list[Value], Listed]] | None = Field(
        None, description='a list with each task\'s domain, such as ["photo", "sketch"]'
    )
    transform: Location | None = Field(None, description='"file.py:name"')
    mean: Numbers | None = Field(None, description="a number, or one for each channel")
    std: Numbers | None = Field(None, description="a number, or one for each channel")
    size: Side | tuple[Side, Side] | None = Field(
        None, description="1 to 4096 pixels, or [height, width]"
    )
    resize: Side | None = Field(None, description="1 to 4096 pixels")
    interpolation: (
        Annotated[Literal["nearest", "bilinear", "bicubic", "lanczos"], Lowered] | None
    ) = Field(None, description='"nearest", "bilinear", "bicubic" or "lanczos"')
    channels: Literal[1, 3] | None = Field(None, description="1 or 3")

    @model_validator(mode="after")
    def _consistent(self) -> "DataTable":
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both `mean` and `std`, or neither")
        if self.std is not None and min(self.std) <= 0:
            raise ValueError("each `std` must be above 0")
        if self.holdout is not None and self.test_split is not None:
            raise ValueError("give `holdout` or `test_split`, not both")
        if self.resize is not None and self.size is None:
            raise ValueError("`resize` needs `size`, the centre crop that follows it")
        if self.domain is not None and self.domains is None:
            raise ValueError("`domain` needs `domains`, a list with each task's domain")
        return self


class ReplayTable(Table):
    """`[replay]`: the training rows that were replayed."""

    indices: Location | list[Any] = Field(description="the path of a JSON list of rows")


class StudyTable(Table):
    """A whole study file. Keys left as None take the defaults of `Study`."""

    scenario: Word = Field(description='"class", "task" or "domain"')
    tasks: list[list[Value]] | Annotated[StrictInt, Field(gt=0)] | None = Field(
        None, description="a list of classes for each task, such as [[0, 1], [2, 3]], or a count"
    )
    checkpoints: Location | list[Location] = Field(description="a glob, or a list of paths")
    initial: Location | None = Field(None, description="a path")
    sites: Names | None = Field(None, description="a list of module paths")
    tokens: int | Word | None = Field(None, description='"all", "class", "pooled" or a number')
    analyses: Names | None = Field(None, description="a list of names")
    pairs: Word | list[list[int]] | None = Field(
        None, description='"last", "next", or a list such as [[0, 2]]'
    )
    seed: int = Field(0, ge=0, lt=2**32, description="a whole number from 0 up")
    latents: int | None = Field(None, description="a whole number")
    expected_accuracy: list[float | str | list[float | str]] | None = Field(
        None, description="a list of accuracies, or of rows of them"
    )
    check: bool | None = Field(None, description="true or false")
    model: ModelTable = Field(ModelTable.model_validate({}), description="a table, [model]")
    data: DataTable = Field(description="a table, [data]")
    dictionary: DictionarySettings = Field(
        DictionarySettings.model_validate({}), description="a table, [dictionary]"
    )
    replay: ReplayTable | None = Field(None, description="a table, [replay], with `indices`")


_TABLES: dict[str, type[BaseModel]] = {
    "": StudyTable,
    "model": ModelTable,
    "data": DataTable,
    "dictionary": DictionarySettings,
    "replay": ReplayTable,
}


def parse(path: Path) -> StudyTable:
    """Read and validate a study file."""
    try:
        return StudyTable.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"It cannot be read ({error.strerror}). Name a study file.") from error
    except UnicodeDecodeError as error:
        raise InputError("It is not UTF-8 text. Save the study file as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"It is not valid TOML: {error}. Text needs straight quotes, and paths need /. Write "
            "true and false in lower case, and tables as { key = value }."
        ) from error
    except ValidationError as error:
        # A misspelt key is also a missing one; the misspelling is the cause.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(explain(faults[0], _TABLES)) from error
