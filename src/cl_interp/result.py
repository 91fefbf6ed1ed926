"""What a run returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from cl_interp.accounts.pair import Pair, PairId
from cl_interp.analyses.registry import built_in
from cl_interp.attribution.reference_sae import reference_recovery
from cl_interp.attribution.stage import load_on_images
from cl_interp.catalogue import images
from cl_interp.catalogue.stage import site_entries
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.stage import load_dictionary
from cl_interp.errors import InputError
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.models.sites import FEATURES
from cl_interp.report.explorer import View, report, single_view
from cl_interp.report.page import Section, figures_in, notebook_frame
from cl_interp.report.page_data import about_feature, about_image
from cl_interp.report.saved_sections import restored_section
from cl_interp.report.sections import Sections, report_sections
from cl_interp.result_files.description import AnalysisInfo
from cl_interp.result_files.saved import REPORT, SavedResult
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings
from cl_interp.store.manifest import SHARDS
from cl_interp.store.shards import Shards
from cl_interp.store.site import Site


@dataclass(frozen=True, repr=False, eq=False)
class Result(SavedResult):
    """A run's tables, figures and features. In a notebook it displays as the report.

    Methods take an old `task` and a `site`; `after` chooses among several pairs, the last by
    default. Those that return features read the store, and `edited` needs the models.
    """

    loaded: LoadedStudy | None = None
    """The study's models and images, if this result comes from running it."""
    drawn: Mapping[str, Section] = field(default_factory=dict)
    """The sections that the user's own analyses drew in that run."""

    @cached_property
    def context(self) -> Context:
        """The store."""
        if self.description is None:
            return Context.open(self.folder)
        findings = {x.name: self.findings(x) for x in self.run.analyses}
        findings = {"features": Findings(vars(self.main_tables)), **findings}
        return Context(self.run.manifest, Shards(self.folder / SHARDS), self.loaded, findings)

    @cached_property
    def _sections(self) -> Sections:
        return report_sections(self, [self._section(x) for x in self.run.analyses])

    @cached_property
    def sections(self) -> list[Section]:
        """The report's sections. Each displays in a notebook."""
        return self._sections.in_order()

    @cached_property
    def figures(self) -> dict[str, list[Any]]:
        """The report's plotly figures, by the title of their section."""
        return {section.title: figures_in(section) for section in self.sections}

    def html(self) -> str:
        """The report."""
        if self.description is None and (self.folder / REPORT).is_file():
            return (self.folder / REPORT).read_text("utf-8")
        return report(self, self._sections)

    def _repr_html_(self) -> str:
        return notebook_frame(self.html())

    def feature(self, feature: int, site: str = FEATURES) -> View:
        """The report's view of one feature."""
        known = self.catalogue.features
        if not ((known.site == site) & (known.feature == feature)).any():
            raise InputError(
                f"There is no feature {feature} at {site!r}. `result.catalogue.features` lists "
                "them."
            )
        address = f"#/feature/{quote(site, safe='')}/{feature}"
        return single_view(self, about_feature(self.catalogue, site, feature), address)

    def image(self, task: int, row: int) -> View:
        """The report's view of the image at a position in a task's test split. One that the report
        does not keep is read from the store."""
        if task not in self.run.manifest.distinct_tasks:
            raise InputError(f"There is no task {task}: {self.run.manifest.distinct_tasks}.")
        if not 0 <= row < (count := self.run.tasks[task].test_images):
            raise InputError(f"Task {task}'s test images are rows 0 to {count - 1}, not {row}.")
        wanted, catalogue = pd.DataFrame({"task": [task], "row": [row]}), self.catalogue
        image, features = (
            x[(x.task == task) & (x.row == row)]
            for x in (catalogue.images, catalogue.image_features)
        )
        if image.empty:
            observed = {site: {task: keys[task]} for site, keys in self.run.observed.items()}
            image = images.image_table(self.context, wanted)
            features = images.image_features(site_entries(self.context, observed), wanted)
        return single_view(self, about_image(catalogue, image, features), f"#/image/{task}/{row}")

    def latents(
        self, task: int, site: str = FEATURES, after: int | None = None
    ) -> Float[Tensor, "image feature"]:
        """The features' values on the task's test images; at an inner site, means over
        positions."""
        key = dict(self.run.latents)[self._pair(task, site, after).id]
        return load_on_images(self.context, key).latents.to_dense()

    def directions(
        self, task: int, site: str = FEATURES, after: int | None = None
    ) -> Float[Tensor, "feature checkpoint width"]:
        """Each feature's direction at each checkpoint from `task` to `after`."""
        span = list(self._pair(task, site, after).span)
        return self.dictionary(task, site, after).directions[span].transpose(0, 1).cpu()

    def dictionary(self, task: int, site: str = FEATURES, after: int | None = None) -> Dictionary:
        """The site's features, with the crosscoder behind them. It is the same for every task."""
        return load_dictionary(self._pair(task, site, after).site, self.run.dictionaries[site])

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
        from cl_interp.attribution.editing import EditedModel

        pair, dictionary = self._pair(task, site, after), self.dictionary(task, site, after)
        checkpoint = pair.after if checkpoint is None else checkpoint
        factors = dict(scale or {}) | dict.fromkeys(remove, 0.0)
        return EditedModel(pair, dictionary, checkpoint, restore, factors)

    def recovery(
        self, task: int, site: str = FEATURES, after: int | None = None, *, sae: Any = None
    ) -> pd.DataFrame:
        """Lost or hidden, for the latents of a sparse autoencoder of the earlier checkpoint alone:
        one trained now, a sae-lens `SAE` or its folder, or a `Crosscoder` of one checkpoint."""
        sae = Path(sae) if isinstance(sae, str) else sae
        return reference_recovery(self._pair(task, site, after), sae)

    def _section(self, analysis: AnalysisInfo) -> Section:
        if analysis.section is None:
            return built_in(analysis.name).draw(self.findings(analysis))
        return self.drawn.get(analysis.name) or restored_section(analysis.section)

    def _pair(self, task: int, site: str, after: int | None) -> Pair:
        known: list[PairId] = [pair for pair, _ in self.run.latents]
        found = [x for x in known if (x.task, x.site) == (task, site) and after in (None, x.after)]
        if not found:
            have = ", ".join(f"({x.task}, {x.site!r}, {x.after})" for x in known) or "none"
            raise InputError(
                f"No features for task {task} at {site!r}. As (task, site, after), there are: "
                f"{have}."
            )
        return Pair(Site(self.context, site, self.loaded), found[-1].before, found[-1].after)
