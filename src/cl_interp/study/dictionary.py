"""The settings of a study's dictionaries."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, model_validator

from cl_interp.errors import InputError
from cl_interp.study.values import Location, Lowered, TomlTable, explain

MAX_LATENTS = 2**14
"""Least squares takes the square of a dictionary's size in memory."""


class DictionarySettings(TomlTable):
    """`[dictionary]`: how each site's crosscoder is trained, or the one to use instead."""

    kind: Annotated[Literal["topk", "batchtopk", "relu", "jumprelu", "matryoshka"], Lowered] = (
        Field("topk", description='"topk", "batchtopk", "relu", "jumprelu" or "matryoshka"')
    )
    latents: int | None = Field(
        None, gt=0, le=MAX_LATENTS, description=f"a whole number from 1 to {MAX_LATENTS}"
    )
    k: int | None = Field(
        None, gt=0, le=MAX_LATENTS, description="a whole number from 1 to the number of latents"
    )
    fits: int = Field(8, gt=0, le=64, description="a whole number from 1 to 64")
    method: Any = Field(None, description='"file.py:name"')
    """A function that is used in place of `crosscoders.pool`: from batches of activations and a
    `crosscoders.Config` to a `Crosscoder`, or to None if it finds no features."""
    path: Location | Path | None = Field(
        None, description="the folder of a saved crosscoder or sae-lens SAE"
    )
    checkpoints: list[Annotated[int, Field(ge=0)]] | None = Field(
        None, min_length=1, description="a list of the checkpoints that it reads, such as [0, 4]"
    )

    @model_validator(mode="after")
    def _consistent(self) -> "DictionarySettings":
        training = ("kind", "latents", "k", "fits", "method")
        changed = [x for x in training if getattr(self, x) != type(self).model_fields[x].default]
        if self.path is not None and changed:
            raise ValueError(f"give `path` or `{changed[0]}`, not both: a saved one is not trained")
        if self.path is None and self.checkpoints is not None:
            raise ValueError("`checkpoints` needs `path`, the dictionary that reads them")
        if self.k and self.latents and self.k > self.latents:
            raise ValueError(f"`k` ({self.k}) must be at most `latents` ({self.latents})")
        return self


def dictionary_settings(
    given: DictionarySettings | Mapping[str, Any], latents: int | None = None
) -> DictionarySettings:
    """Checked settings with an absolute path. `latents` is the study's own key of that name."""
    values = dict(given)
    if latents is not None and values.get("latents") not in (None, latents):
        raise InputError("`latents` is given twice. Keep the one under [dictionary].")
    if latents is not None:
        values["latents"] = latents
    try:
        settings = DictionarySettings.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        fault["loc"] = ("dictionary", *fault["loc"])
        raise InputError(explain(fault, {"dictionary": DictionarySettings})) from error
    path = settings.path and str(Path(settings.path).expanduser().absolute())
    return settings.model_copy(update={"path": path})
