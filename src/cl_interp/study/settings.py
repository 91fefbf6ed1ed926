"""A study's settings. `Study`, the study file and the store's manifest all inherit these fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any, get_args

from pydantic import Field

from cl_interp.errors import InputError, require_one_of
from cl_interp.metrics import METRICS, Metric
from cl_interp.study.dictionary import DictionarySettings, dictionary_settings
from cl_interp.study.layout import Scenario
from cl_interp.study.values import Listed, Word

CUSTOM = "custom"
"""What a manifest holds in place of a metric, classifier or dictionary method of the user's."""
_WORDS = {
    "scenario": get_args(Scenario),
    "tokens": ("all", "class", "pooled"),
    "pairs": ("last", "next"),
    "metric": tuple(METRICS),
    "precision": ("auto", "float32", "float16", "bfloat16"),
}


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    """What to find out about a study's checkpoints. A study file's errors quote the
    descriptions."""

    scenario: Annotated[Word, Field(description='"class", "task" or "domain"')]
    """"task": predict among the task's classes; "class": among all seen; "domain"."""

    sites: Annotated[Sequence[str], Listed, Field(description="a list of module paths")] = (
        "features",
    )
    """Module paths. "features" is the head's input; "depth" stands for every block or stage."""

    depth: Annotated[bool, Field(description="true or false")] = True
    """Whether an image model's blocks each get an account, from a sample of the images. Unlike
    `sites`, they get no features and take no room in the store."""

    tokens: Annotated[int | Word, Field(description='"all", "class", "pooled" or a number')] = 8
    """The positions of an inner site to store: "all", "class", "pooled", or a number to sample."""

    analyses: Annotated[Sequence[Any], Listed, Field(description="a list of names")] = (
        "collapse",
        "probes",
    )
    """Names of built-in analyses, or `Analysis` objects."""

    pairs: Annotated[
        Word | Sequence[Sequence[int]],
        Field(description='"last", "next", or a list such as [[0, 2]]'),
    ] = "last"
    """Compare each task's checkpoint with the "last", the "next", or as `[before, after]` lists."""

    metric: Any = "accuracy"
    """The score whose fall the accounts explain: "accuracy", "log-likelihood", or a `Metric`."""

    dictionary: Mapping[str, Any] | DictionarySettings = field(default_factory=dict)
    """The keys of `[dictionary]`: `kind`, `latents`, `k` and `fits`; or `method`; or `path`."""

    latents: Annotated[int | None, Field(description="a whole number")] = None
    """Short for `dictionary={"latents": ...}`."""

    seed: Annotated[int, Field(ge=0, lt=2**32, description="a whole number from 0 up")] = 0
    """Seeds the samples of images and tokens, and the dictionaries."""

    device: Annotated[Word | None, Field(description='"cpu", "cuda" or "cuda:1"')] = None
    """Where all stages compute. By default, the GPU if there is one."""

    precision: Annotated[Word, Field(description='"auto", "float32", "float16" or "bfloat16"')] = (
        "auto"
    )
    """Of the recording. "auto" is float16 on a GPU if a check finds it faithful, and else
    float32."""

    batch_size: Annotated[int | None, Field(description="a whole number")] = None
    """How many examples to run at once. By default it follows from the model's size."""

    check: Annotated[bool, Field(description="true or false")] = True
    """Whether to stop when the checkpoints look wrongly rebuilt."""

    title: Annotated[str | None, Field(description="a string")] = None
    """The report's title. By default it names the model and the data."""

    model_name: Annotated[str | None, Field(description="a string")] = None
    data_name: Annotated[str | None, Field(description="a string")] = None
    """What the report calls them. By default they are named as in the study file."""

    def settings(self) -> dict[str, Any]:
        """These fields by name, without those that a subclass adds."""
        return {setting.name: getattr(self, setting.name) for setting in fields(StudySettings)}

    @cached_property
    def dictionary_settings(self) -> DictionarySettings:
        """`dictionary` and `latents`, checked and joined."""
        return dictionary_settings(self.dictionary, self.latents)

    @cached_property
    def chosen_metric(self) -> Metric:
        """The `Metric` that `metric` names, or is."""
        if isinstance(self.metric, Metric):
            return self.metric
        require_one_of("metric", str(self.metric), METRICS)
        return METRICS[self.metric]

    def require_valid_settings(self) -> None:
        """Refuse a setting that cannot be meant."""
        for name, known in _WORDS.items():
            if isinstance(value := getattr(self, name), str):
                require_one_of(name, value, known)
        for name in ("tokens", "latents", "batch_size"):
            if isinstance(value := getattr(self, name), int) and value < 1:
                raise InputError(f"`{name}` is {value}; it must be at least 1.")
        for name in ("sites", "analyses"):
            if isinstance(value := getattr(self, name), str):
                raise InputError(f"`{name}` must be a list, such as [{value!r}].")
        if not self.sites:
            raise InputError('`sites` is empty. Leave it out, or name a site such as "features".')
        _ = self.chosen_metric
        if (method := self.dictionary_settings.method) is not None and not callable(method):
            raise InputError(
                f'[dictionary] `method` must be a function or "file.py:name", not {method!r}.'
            )
