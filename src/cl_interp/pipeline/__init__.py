"""The stages of a run, in order. Each takes what the earlier ones returned."""

from pathlib import Path
from typing import Literal

from cl_interp.accounts.depth import depth_accounts
from cl_interp.accounts.pair import pairs_at
from cl_interp.accounts.stage import measure_accounts
from cl_interp.attribution.stage import measure_features
from cl_interp.attribution.steps import step_accounts
from cl_interp.catalogue.stage import make_catalogue, observe_tasks
from cl_interp.devices import Team
from cl_interp.dictionaries.stage import fit_dictionaries
from cl_interp.pipeline.assembly import assemble, publish, run_analyses
from cl_interp.pipeline.initial import initial_study
from cl_interp.pipeline.job import Job, recorded_job
from cl_interp.result import Result
from cl_interp.result_files.saved import INITIAL, MAIN_FILES
from cl_interp.result_files.summary import SUMMARY
from cl_interp.result_files.tables import main_tables
from cl_interp.store.context import Context
from cl_interp.store.site import studied_sites
from cl_interp.study.study import Study

Stage = Literal["record", "crosscode", "analyze", "report"]


def run(
    study: Study | str | Path, out: str | Path, *, team: Team | None = None, report: bool = True
) -> Result:
    """Do the whole job, and write `report.html`, `summary.json` and `features.parquet` into `out`.

    `study` is a `Study`, a study file, or a folder that holds a recorded study. A run resumes, and
    redoes only what its inputs outdate. Under `torchrun` the processes share the work,
    unless `team=Team()` gives this one the study to itself. `report=False` leaves the report out.
    """
    return _analyze(study, out, team or Team.launched(), report)


def record(study: Study | str | Path, out: str | Path, *, team: Team | None = None) -> Context:
    """Only fill the activation store, and return the context that reads it."""
    with recorded_job(study, out, team or Team.launched()) as job:
        return job.context()


def run_until(last: Stage, study: Study | str | Path, out: str | Path, team: Team) -> Result | None:
    """Bring a stage, and those before it, up to date. The first two stages give no result."""
    if last in ("analyze", "report"):
        return _analyze(study, out, team, report=last == "report")
    with recorded_job(study, out, team) as job:
        if last == "crosscode":
            fit_dictionaries(studied_sites(job.store), job.settings().dictionary_settings, team)
    return None


def _analyze(study: Study | str | Path, out: str | Path, team: Team, report: bool) -> Result:
    with recorded_job(study, out, team, writes=MAIN_FILES) as job:
        settings, analyses = job.settings(), job.analyses()
        sites = studied_sites(job.store, job.loaded)
        pairs = pairs_at(sites, settings.chosen_metric)
        accounts = measure_accounts(pairs, team)
        depth = depth_accounts(job.store, job.loaded, settings.chosen_metric, team)
        dictionaries = fit_dictionaries(sites, settings.dictionary_settings, team)
        features = measure_features(pairs, dictionaries, team)
        tables = main_tables(accounts, features, step_accounts(pairs, team), depth)
        with team.leader_first():
            observed = observe_tasks(sites, dictionaries, features, settings.chosen_metric)
            catalogue = make_catalogue(job.store, sites, dictionaries, observed, tables.faces)
            analysed = run_analyses(analyses, job.context(), tables)
        initial = _initial(job, team, report)
        result = assemble(
            job, tables, analysed, dictionaries, features, observed, catalogue, initial
        )
        if team.leads:
            publish(result, job.folder, report)
        job.drop_unused_shards(team)
        team.wait()
    return result


def _initial(job: Job, team: Team, report: bool) -> Result | None:
    """The study of what the initial model knew: run now, or as it was left."""
    folder = job.folder.path / INITIAL
    if job.loaded and (known := job.loaded.study.initial_data):
        return _analyze(initial_study(job.loaded, known), folder, team, report)
    was_run = job.store.manifest.has_initial_data and (folder / SUMMARY).exists()
    return Result.load(folder) if was_run else None
