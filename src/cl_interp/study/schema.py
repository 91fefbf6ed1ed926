"""The keys of a study file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    StrictInt,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.dataclasses import dataclass

from cl_interp.errors import InputError
from cl_interp.models.axes import Axes
from cl_interp.study.dictionary import DictionarySettings
from cl_interp.study.settings import StudySettings
from cl_interp.study.values import (
    STRICT_KEYS,
    UNKNOWN_KEY,
    Count,
    Listed,
    Location,
    Lowered,
    Names,
    Numbers,
    Side,
    TomlTable,
    Value,
    Word,
    explain,
)

_Window = Annotated[StrictInt, Field(ge=4, le=2**15)]


class ModelTable(TomlTable):
    """`[model]`: how to build the network. Hugging Face folders need none of it."""

    timm: str | None = Field(None, description='a timm name, such as "resnet18"')
    hf: Location | None = Field(None, description="a hub name or a folder")
    factory: Location | None = Field(None, description='"file.py:name"')
    args: dict[str, Any] = Field({}, description="a table, such as { num_classes = 10 }")
    head: str | None = Field(None, description="a module's path")
    axes: dict[str, Axes] = Field(
        {}, description='a table of sites, such as { "conv" = { channels = 1, grid = [4, 8] } }'
    )
    classifier: Location = Field("head", description='"head", "nearest_mean" or "file.py:name"')
    prototypes: Location | None = Field(None, description="a file, a glob, or a saved array's name")
    bias_correction: list[list[Any]] | None = Field(
        None, description="a list with [scale, shift] for each checkpoint"
    )
    forward_args: dict[str, Any] = Field({}, description="a table, such as { test = true }")
    prompt_keys: Names | None = Field(None, description='a list of names, such as ["prompt_key"]')
    ignore: Names = Field([], description='a list of names of weights, such as ["projector"]')
    tokenizer: Location | None = Field(None, description="a hub name or a folder")
    prefix: str | None = Field(None, description='a string, such as "net."')
    outputs: Word | list[int] = Field("learned", description='"learned", "labels" or a list')

    @model_validator(mode="after")
    def _one_kind(self) -> "ModelTable":
        if sum(kind is not None for kind in (self.timm, self.hf, self.factory)) > 1:
            raise ValueError("give only one of `timm`, `hf` and `factory`")
        return self


class DataTable(TomlTable):
    """`[data]`: where the examples are, which to take, and how to prepare them."""

    source: Location = Field(description="a hub name, or a folder of parquet files or images")
    config: str | None = Field(None, description="the name of a configuration of the data set")
    image: str | None = Field(None, description="a column's name")
    text: str | None = Field(None, description="a column's name")
    window: _Window | None = Field(None, description="a number of tokens, from 4 to 32768")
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
    exif: bool = Field(True, description="true or false")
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


class InitialDataTable(DataTable):
    """`[initial_data]`: what the model knew before the first task. It is prepared as `[data]` is,
    but for the keys that it gives."""

    classes: list[Value] | None = Field(None, description="a list of labels or names")
    outputs: Word | list[int] | None = Field(None, description='"labels", "learned" or a list')


class CorpusTable(TomlTable):
    """`[[corpus]]`: the text of one of a language model's tasks."""

    source: Location = Field(description="a hub name, a file or a folder")
    config: str | None = Field(None, description="the name of a configuration of the data set")
    text: str | None = Field(None, description="a column's name")
    prompt: str | None = Field(None, description="a column's name")
    separator: Annotated[str, StringConstraints(strip_whitespace=False)] = Field(
        "\n", description="a string"
    )
    window: _Window | None = Field(None, description="a number of tokens, from 4 to 32768")
    train_split: str | None = Field(None, description="a split's name")
    test_split: str | None = Field(None, description="a split's name")
    test_documents: Count | None = Field(None, description="a whole number above 0")
    where: dict[str, Annotated[list[Value], Listed]] = Field(
        {}, description='a table of columns and their values, such as { topic = "travel" }'
    )


class ReplayTable(TomlTable):
    """`[replay]`: the training rows that were replayed."""

    indices: Location | list[Any] | None = Field(
        None, description="the path of a JSON list of rows"
    )
    buffer: bool = Field(False, description="true or false")

    @model_validator(mode="after")
    def _one_source(self) -> "ReplayTable":
        if self.buffer == (self.indices is not None):
            raise ValueError("give either `indices` or `buffer = true`")
        return self


@dataclass(frozen=True, kw_only=True, config=STRICT_KEYS)
class CommonFile(StudySettings):
    """The keys that every study file may have."""

    tasks: list[list[Value]] | Annotated[StrictInt, Field(gt=0)] | None = Field(
        None, description="a list of classes for each task, such as [[0, 1], [2, 3]], or a count"
    )
    initial: Location | None = Field(None, description='a path, or "pretrained"')
    analyses: Names = Field(list(StudySettings.analyses), description="a list of names")
    expected_accuracy: list[float | str | list[float | str]] | None = Field(
        None, description="a list of accuracies, or of rows of them"
    )
    model: ModelTable = Field(ModelTable.model_validate({}), description="a table, [model]")
    dictionary: DictionarySettings = Field(
        DictionarySettings.model_validate({}), description="a table, [dictionary]"
    )
    replay: ReplayTable | None = Field(None, description="a table, [replay], with `indices`")


@dataclass(frozen=True, kw_only=True, config=STRICT_KEYS)
class CheckpointsFile(CommonFile):
    """A study of saved networks."""

    checkpoints: Location | list[Location] = Field(description="a glob, or a list of paths")
    steps: list[Location | Literal[""]] = Field(
        [], description='a list with a glob, or "", for each task'
    )


@dataclass(frozen=True, kw_only=True, config=STRICT_KEYS)
class CorpusFile(CheckpointsFile):
    """A study of a language model."""

    scenario: Literal["domain"] = Field("domain", description="left out, for a language model")
    corpus: list[CorpusTable] = Field(description="a table, [[corpus]], for each task")


@dataclass(frozen=True, kw_only=True, config=STRICT_KEYS)
class StudyFile(CheckpointsFile):
    """A study of classifiers."""

    expected_batch_size: Count | None = Field(None, description="a whole number above 0")
    data: DataTable = Field(description="a table, [data]")
    initial_data: InitialDataTable | None = Field(None, description="a table, [initial_data]")


@dataclass(frozen=True, kw_only=True, config=STRICT_KEYS)
class ArraysFile(CommonFile):
    """A study of features, logits and labels that were saved elsewhere."""

    arrays: Location | list[Location] = Field(description="a glob, or a list of paths")
    class_names: Names = Field([], description="a list with the name of each label")


_TABLES: dict[str, type] = {
    "model": ModelTable,
    "data": DataTable,
    "initial_data": InitialDataTable,
    "corpus": CorpusTable,
    "dictionary": DictionarySettings,
    "replay": ReplayTable,
}


def parse(path: Path) -> StudyFile | CorpusFile | ArraysFile:
    """Read and validate a study file."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        kind: Any = (
            ArraysFile if "arrays" in content else CorpusFile if "corpus" in content else StudyFile
        )
        if kind is ArraysFile and (others := {"checkpoints", "data"} & content.keys()):
            raise InputError(f"`arrays` takes the place of `{min(others)}`. Give only one of them.")
        return TypeAdapter(kind).validate_python(content)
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
        faults = sorted(error.errors(), key=lambda fault: fault["type"] not in UNKNOWN_KEY)
        raise InputError(explain(faults[0], {"": kind} | _TABLES)) from error
