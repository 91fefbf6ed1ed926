"""The stages of a run, in order."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from cl_interp.accounts.measuring import measure
from cl_interp.analyses.registry import BUILT_IN, resolve
from cl_interp.analyses.running import run_analyses
from cl_interp.devices import Team
from cl_interp.dictionaries.fitting import crosscode
from cl_interp.errors import InputError
from cl_interp.report.outputs import MAIN_FILES, keep_earlier_format, publish
from cl_interp.result import Result
from cl_interp.store.context import Context
from cl_interp.store.folder import Folder
from cl_interp.store.manifest import MANIFEST
from cl_interp.store.record import record_study
from cl_interp.study.file import read_study
from cl_interp.study.study import Study

Stage = Literal["record", "crosscode", "analyze", "report"]


def run(study: Study | str | Path, out: str | Path, *, team: Team | None = None) -> Result:
    """Do the whole job, and write `report.html`, `summary.json` and `features.parquet` into `out`.

    `study` is a `Study`, a study file, or a folder that holds a recorded study. A run resumes, and
    redoes only what its inputs outdate. Under `torchrun` the processes share the work,
    unless `team=Team()` gives this one the study to itself.
    """
    return run_until("report", study, out, team or Team.launched())


def record(study: Study | str | Path, out: str | Path, *, team: Team | None = None) -> Context:
    """Only fill the activation store, and return the context that reads it."""
    return run_until("record", study, out, team or Team.launched()).context


def run_until(last: Stage, study: Study | str | Path, out: str | Path, team: Team) -> Result:
    """Bring a stage, and those before it, up to date."""
    folder, source = Folder(out), _opened(study, out)
    wanted: Any = source.analyses if isinstance(source, Study) else _built_in(source)
    analyses = resolve(wanted)
    folder.require_free([MANIFEST, *(MAIN_FILES if last in ("analyze", "report") else ())])
    with folder.locked() if team.leads else nullcontext():
        if team.leads:
            keep_earlier_format(folder)
        team.wait()
        context = record_study(source, folder, team) if isinstance(source, Study) else source
        result = Result(context, analyses)
        if last == "record":
            return result
        crosscode(context, team)
        if last == "crosscode":
            return result
        context.findings["features"] = measure(context, team)
        for _ in team.leader_first():
            run_analyses(context, analyses)
        if team.leads:
            publish(result, folder, report=last == "report")
        team.wait()
    return result


def _opened(study: Study | str | Path, out: str | Path) -> Study | Context:
    if isinstance(study, Study):
        return study
    if not Path(study).is_dir():
        return read_study(Path(study))
    context = Context.open(study)
    if Path(study).resolve() != Path(out).resolve():
        raise InputError(
            f"A recorded study's results stay with its store: give {study} as the output."
        )
    return context


def _built_in(context: Context) -> list[str]:
    return [name for name in context.manifest.analyses if name in BUILT_IN]
