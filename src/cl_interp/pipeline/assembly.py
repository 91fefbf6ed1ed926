"""From what the stages found to a `Result`, and to its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

from cl_interp.accounts.pair import PairId
from cl_interp.analyses.analysis import Analysis, BuiltIn
from cl_interp.analyses.registry import IMAGES, built_in
from cl_interp.analyses.stage import run_analysis
from cl_interp.attribution.stage import PairFeatures
from cl_interp.catalogue.stage import Catalogue, Observed
from cl_interp.pipeline.job import Job, KeptAnalysis
from cl_interp.report.page import Section
from cl_interp.report.saved_sections import restored_section, saved_section
from cl_interp.result import Result
from cl_interp.result_files.description import AnalysisInfo, RunInfo, Units, task_info
from cl_interp.result_files.saved import INITIAL, REPORT, table_name
from cl_interp.result_files.summary import initial_summary, summarise
from cl_interp.result_files.tables import MainTables
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings
from cl_interp.store.folder import Folder


@dataclass(frozen=True)
class Analysed:
    """One analysis's findings."""

    name: str
    findings: Findings
    section: Section | None
    """None for a built-in analysis, which is drawn when the report is."""


def run_analyses(
    analyses: Sequence[Analysis | KeptAnalysis], context: Context, tables: MainTables
) -> list[Analysed]:
    """Each analysis in turn. Its context holds the main tables, and what the earlier ones found."""
    done: list[Analysed] = []
    has_classes = not context.layout.vocabulary
    for analysis in [*analyses, built_in(IMAGES)] if analyses and has_classes else analyses:
        if isinstance(analysis, KeptAnalysis):
            done.append(
                Analysed(analysis.name, analysis.findings, restored_section(analysis.section))
            )
            continue
        so_far = {"features": Findings(vars(tables))} | {x.name: x.findings for x in done}
        findings = run_analysis(analysis, replace(context, findings=MappingProxyType(so_far)))
        section = None if isinstance(analysis, BuiltIn) else analysis.draw(findings)
        done.append(Analysed(analysis.name, findings, section))
    return done


def assemble(
    job: Job,
    tables: MainTables,
    analysed: Sequence[Analysed],
    dictionaries: dict[str, str],
    features: Mapping[PairId, PairFeatures],
    observed: Observed,
    catalogue: Catalogue,
    initial: Result | None,
) -> Result:
    """The result of a run, which holds all that its report needs."""
    store, metric = job.store, job.settings().chosen_metric
    units = Units(name=metric.name, unit=metric.unit, example=store.manifest.kind)
    description = RunInfo(
        manifest=store.manifest,
        units=units,
        tasks=[task_info(store, task) for task in store.layout.tasks],
        analyses=[_info(x) for x in analysed],
        dictionaries=dictionaries,
        latents=[(pair, found.latents) for pair, found in features.items()],
        observed=observed,
    )
    others = {
        table_name(x.name, name): t for x in analysed for name, t in x.findings.tables.items()
    }
    additions = [x.findings.summary for x in analysed]
    if initial is not None:
        additions.insert(0, {INITIAL: initial_summary(initial.summary)})
    return Result(
        job.folder.path,
        summarise(store, tables, units, additions),
        vars(tables) | others,
        description,
        vars(catalogue),
        {name: content for x in analysed for name, content in x.findings.files.items()},
        job.loaded,
        {x.name: x.section for x in analysed if x.section},
    )


def publish(result: Result, folder: Folder, report: bool) -> None:
    """Write the result's files, and perhaps the report. An outdated report does not stay."""
    files = result.contents()
    if report or (folder.path / REPORT).exists():
        files[REPORT] = result.html()
    folder.publish(files)


def _info(analysed: Analysed) -> AnalysisInfo:
    return AnalysisInfo(
        name=analysed.name,
        tables=list(analysed.findings.tables),
        summary=list(analysed.findings.summary),
        files=list(analysed.findings.files),
        section=saved_section(analysed.section) if analysed.section else None,
    )
