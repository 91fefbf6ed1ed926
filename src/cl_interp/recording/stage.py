"""From a study to its store."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cl_interp.devices import Team
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.recording.losses import record_losses
from cl_interp.recording.precision import chosen_precision
from cl_interp.recording.shard_writer import ShardWriter
from cl_interp.store.folder import Folder
from cl_interp.store.manifest import MANIFEST, SHARDS, Manifest
from cl_interp.store.shards import Shards
from cl_interp.store.store import Store
from cl_interp.study.settings import CUSTOM
from cl_interp.study.study import Study
from cl_interp.validation.alternatives import check_distinct, check_order, check_preprocessing
from cl_interp.validation.batches import check_logged_batches
from cl_interp.validation.dry_run import DryRun, dry_runs
from cl_interp.validation.rebuild import (
    check_doubts,
    check_rebuild,
    is_vouched_for,
    require_outputs,
)
from cl_interp.validation.unused_weights import check_weights_matter

AnalysisSettings = Mapping[str, dict[str, Any] | None]


def record_study(
    loaded: LoadedStudy, analyses: AnalysisSettings, folder: Folder, team: Team
) -> Store:
    """Check the checkpoints, record what the store lacks, and write its manifest. The small test
    splits come first, so that the checks on them can stop a run early."""
    study, shards = loaded.study, Shards(folder.path / SHARDS)
    if team.leads:
        logging.getLogger(__name__).info(study.preprocessing)
    checkpoints = dry_runs(loaded, shards, team)
    last_of_task, failing = [checkpoints[task] for task in study.layout.tasks], []
    has_classes = not study.layout.vocabulary
    if has_classes:
        require_outputs(study.layout, last_of_task)
    checking = study.check and has_classes and not is_vouched_for(study, last_of_task)
    if checking:
        check_doubts(last_of_task)
        with team.leader_first():
            check_weights_matter(loaded, shards, last_of_task)
        check_preprocessing(loaded, shards, last_of_task[0])
        failing = check_rebuild(study, last_of_task)
    with team.leader_first():
        precision = chosen_precision(loaded, checkpoints, shards)
    writer = ShardWriter(loaded, checkpoints, shards, precision)
    writer.require_room()

    writer.record("test", team)
    losses = record_losses(loaded, {id: x.info for id, x in checkpoints.items()}, shards, team)
    manifest = _manifest(study, analyses, checkpoints, writer.entries() | losses, precision)
    tested = Store(manifest, shards, device=loaded.device)
    if checking:
        check_order(tested, failing)
        check_distinct(tested)
    with team.leader_first():
        batched = check_logged_batches(loaded, tested)

    writer.record("train", team)
    manifest = _manifest(study, analyses, checkpoints, writer.entries() | losses, precision)
    store = Store(replace(manifest, batched=batched), shards, device=loaded.device)
    if team.leads:
        folder.write(MANIFEST, store.manifest.to_json())
    return store


def _manifest(
    study: Study,
    analyses: AnalysisSettings,
    checkpoints: Mapping[int, DryRun],
    entries: dict[str, list[str]],
    precision: str,
) -> Manifest:
    dictionary = study.dictionary_settings
    if dictionary.method is not None:
        dictionary = dictionary.model_copy(update={"method": CUSTOM})
    settings: dict[str, Any] = study.settings() | {
        "sites": checkpoints[0].sites,
        "pairs": study.compared,
        "analyses": list(analyses),
        "metric": study.metric if isinstance(study.metric, str) else CUSTOM,
        "dictionary": dictionary,
        "latents": dictionary.latents,
        "precision": precision,
    }
    return Manifest(
        **settings,
        analysis_settings=dict(analyses),
        kind=study.kind,
        classes=study.layout.classes,
        names=study.layout.names,
        outputs=study.layout.outputs,
        classifier=study.classifier if isinstance(study.classifier, str) else CUSTOM,
        replay=study.replayed,
        has_initial_data=study.initial_data is not None,
        preprocessing=study.preprocessing,
        studied=checkpoints[0].studied,
        checkpoints={id: dry_run.info for id, dry_run in checkpoints.items()},
        shards=dict(sorted(entries.items())),
    )
