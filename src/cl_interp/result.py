"""What a run returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from cl_interp.accounts.anchored import anchored_recovery
from cl_interp.accounts.measuring import latents_of
from cl_interp.accounts.pair import Pair, pairs
from cl_interp.analyses.analysis import Analysis
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.fitting import load_dictionary
from cl_interp.errors import InputError
from cl_interp.models.sites import FEATURES
from cl_interp.report.page import Section, figures_in, notebook_frame, page
from cl_interp.report.sections import feature_sections
from cl_interp.report.summary import summarise
from cl_interp.store.context import Context


@dataclass(frozen=True, repr=False)
class Result:
    """A run's tables, figures and features. In a notebook it displays as the report.

    Methods take an old `task` and a `site`; `after` chooses among several pairs, the last by
    default.
    """

    context: Context
    analyses: Sequence[Analysis]

    @property
    def features(self) -> pd.DataFrame:
        """A row for each account, feature and checkpoint, as in `features.parquet`."""
        return self.tables["features"]

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table, by the name of its file."""
        return {
            name if owner == "features" else f"{owner}_{name}": table
            for owner, findings in self.context.findings.items()
            for name, table in findings.tables.items()
        }

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`."""
        return summarise(self.context)

    @cached_property
    def sections(self) -> list[Section]:
        """The report's sections. Each displays in a notebook."""
        drawn = [a.draw(self.context.findings[a.name]) for a in self.analyses]
        *opening, provenance = feature_sections(self.context)
        return [*opening, *drawn, provenance]

    @cached_property
    def figures(self) -> dict[str, list[Any]]:
        """The report's plotly figures, by the title of their section."""
        return {section.title: figures_in(section) for section in self.sections}

    def html(self) -> str:
        """The report."""
        return page("What was forgotten, and how", self.sections)

    def _repr_html_(self) -> str:
        return notebook_frame(self.html())

    def latents(
        self, task: int, site: str = FEATURES, after: int | None = None
    ) -> Float[Tensor, "image feature"]:
        """The features' values on the task's test images; at an inner site, means over
        positions."""
        return latents_of(self._pair(task, site, after))

    def directions(
        self, task: int, site: str = FEATURES, after: int | None = None
    ) -> Float[Tensor, "feature checkpoint width"]:
        """Each feature's direction at each checkpoint from `task` to `after`."""
        pair = self._pair(task, site, after)
        directions = load_dictionary(pair.site).directions[pair.before : pair.after + 1]
        return directions.transpose(0, 1).cpu()

    def dictionary(self, task: int, site: str = FEATURES, after: int | None = None) -> Dictionary:
        """The site's features, with the crosscoder behind them. It is the same for every task."""
        return load_dictionary(self._pair(task, site, after).site)

    def edited(
        self,
        task: int,
        site: str = FEATURES,
        after: int | None = None,
        *,
        checkpoint: int | None = None,
        restore: Sequence[int] = (),
        remove: Sequence[int] = (),
        scale: Mapping[int, float] | None = None,
    ) -> Any:
        """A `HookedModel` of a checkpoint (by default the later) in which these features have
        their old directions back, are removed, or are multiplied by a factor."""
        from cl_interp.accounts.editing import EditedModel

        pair, factors = (
            self._pair(task, site, after),
            dict(scale or {}) | dict.fromkeys(remove, 0.0),
        )
        return EditedModel(pair, pair.after if checkpoint is None else checkpoint, restore, factors)

    def recovery(
        self, task: int, site: str = FEATURES, after: int | None = None, *, sae: Any = None
    ) -> pd.DataFrame:
        """Lost or hidden, for the latents of a sparse autoencoder of the earlier checkpoint alone:
        one trained now, a sae-lens `SAE` or its folder, or a `Crosscoder` of one checkpoint."""
        sae = Path(sae) if isinstance(sae, str) else sae
        return anchored_recovery(self._pair(task, site, after), sae)

    def _pair(self, task: int, site: str, after: int | None) -> Pair:
        known = pairs(self.context)
        found = [p for p in known if (p.task, p.site.name) == (task, site)]
        if not (found := [p for p in found if after in (None, p.after)]):
            have = ", ".join(f"({p.task}, {p.site.name!r}, {p.after})" for p in known) or "none"
            raise InputError(
                f"No features for task {task} at {site!r}. As (task, site, after), there are: "
                f"{have}."
            )
        return found[-1]
