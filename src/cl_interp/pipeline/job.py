"""Opening a run: holding its folder, recording its study, and settling what is to be done."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cl_interp.analyses.analysis import Analysis, BuiltIn
from cl_interp.analyses.registry import BUILT_IN, built_in, resolve
from cl_interp.devices import Team
from cl_interp.errors import InputError
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.memory import is_out_of_memory
from cl_interp.recording.stage import record_study
from cl_interp.result_files.description import SavedSection
from cl_interp.result_files.saved import RUN, SavedResult, keep_earlier_format
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings
from cl_interp.store.folder import Folder
from cl_interp.store.manifest import MANIFEST
from cl_interp.store.store import Store
from cl_interp.study.file import read_study
from cl_interp.study.settings import CUSTOM, StudySettings
from cl_interp.study.study import Study
from crosscoders import DivergedError
from crosscoders.training import full_precision

_RUN_THE_STUDY = (
    "which the folder does not hold. Run the study itself: its study file, its `Study`, or "
    "`Recorder.run()`. `cl_interp.Result.load` opens finished results as they are."
)


@dataclass(frozen=True)
class KeptAnalysis:
    """What one of the user's analyses found in an earlier run on the same store."""

    name: str
    findings: Findings
    section: SavedSection


@dataclass(frozen=True)
class Job:
    """A recorded study in its folder."""

    folder: Folder
    store: Store
    loaded: LoadedStudy | None
    """None if the run was given the folder, and not the study."""

    def context(self) -> Context:
        """The view that analyses get."""
        store = self.store
        return Context(store.manifest, store.shards, self.loaded, device=store.device)

    def drop_unused_shards(self, team: Team) -> None:
        """After a whole run of the study, delete the shards that it had no use for. What analyses
        keep for this same store stays."""
        manifest, shards = self.store.manifest, self.store.shards
        used = set().union(*team.gather([shards.used]), *manifest.shards.values())
        # Each of these holds a model's outputs, by which a later run sees that it has changed.
        used |= {checkpoint.key for checkpoint in manifest.checkpoints.values()}
        if self.loaded and team.leads:
            shards.drop_all_but(used, owner=self.store.key)

    def settings(self) -> StudySettings:
        """The study's, or else those that were recorded with it."""
        if self.loaded:
            return self.loaded.study
        manifest = self.store.manifest
        for name, value in {
            "metric": manifest.metric,
            "method": manifest.dictionary.method,
        }.items():
            if value == CUSTOM:
                raise InputError(f"This study has a `{name}` of your own, {_RUN_THE_STUDY}")
        return manifest

    def analyses(self) -> list[Analysis | KeptAnalysis]:
        """The study's analyses. From a folder, ours come with their recorded settings, and the
        user's as the last run left them. Those that do not apply are left out."""
        ruled_out = self.store.manifest.inapplicable
        found = list(resolve(self.loaded.study.analyses)) if self.loaded else self._recorded()
        return [x for x in found if not (isinstance(x, BuiltIn) and x.name in ruled_out)]

    def _recorded(self) -> list[Any]:
        manifest, found = self.store.manifest, list[Analysis | KeptAnalysis]()
        for name in manifest.analyses:
            settings = manifest.analysis_settings.get(name, {})
            if name in BUILT_IN and settings is not None:
                found.append(built_in(name, settings))
            elif kept := self._kept(name):
                found.append(kept)
        return found

    def _kept(self, name: str) -> KeptAnalysis | None:
        if not (self.folder.path / RUN).exists():
            return None
        earlier = SavedResult.load(self.folder.path)
        for analysis in earlier.run.analyses:
            if analysis.name == name and analysis.section:
                if earlier.run.manifest.key != self.store.key:
                    raise InputError(
                        f"The store has changed since your analysis {name!r} ran. Running it again "
                        f"needs its code, {_RUN_THE_STUDY}"
                    )
                return KeptAnalysis(name, earlier.findings(analysis), analysis.section)
        return None


@contextmanager
def recorded_job(
    source: Study | str | Path, out: str | Path, team: Team, writes: Sequence[str] = ()
) -> Iterator[Job]:
    """Hold the folder, and bring its store up to date. A run that would overwrite one of `writes`
    that is not ours is refused first."""
    folder, study = Folder(out), _study(source, out)
    analyses = resolve(study.analyses) if study else []
    folder.require_free([MANIFEST, *writes])
    with folder.locked() if team.leads else nullcontext(), _plain_run():
        if team.leads:
            keep_earlier_format(folder)
        team.wait()
        if study is None:
            yield Job(folder, Store.open(folder.path), None)
        else:
            loaded = LoadedStudy(study)
            settings = {x.name: x.settings if isinstance(x, BuiltIn) else None for x in analyses}
            yield Job(folder, record_study(loaded, settings, folder, team), loaded)


@contextmanager
def _plain_run() -> Iterator[None]:
    """Float32 whatever the caller has set, and failures that are no fault of ours as messages."""
    try:
        with full_precision():
            yield
    except DivergedError as error:
        raise InputError(f"A dictionary could not be fitted. {error}") from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"Out of memory ({error!s:.160}). Free some and run again, which resumes; or study "
            "fewer `sites` or `tokens`, or set `depth = false`."
        ) from error


def _study(source: Study | str | Path, out: str | Path) -> Study | None:
    """The study, or None if `source` is the folder of a recorded one."""
    if isinstance(source, Study):
        return source
    if not Path(source).is_dir():
        return read_study(Path(source))
    Store.open(source)
    if Path(source).resolve() != Path(out).resolve():
        raise InputError(
            f"A recorded study's results stay with its store: give {source} as the output."
        )
    return None
