"""From a study to its store."""

import logging

from cl_interp.devices import Team
from cl_interp.store.alternatives import check_order, check_preprocessing
from cl_interp.store.context import Context
from cl_interp.store.folder import Folder
from cl_interp.store.manifest import MANIFEST, SHARDS, Manifest
from cl_interp.store.rebuild import check_logged, check_rebuild, require_outputs
from cl_interp.store.recording import Recording
from cl_interp.store.shards import Shards
from cl_interp.store.sources import Sources
from cl_interp.store.survey import survey
from cl_interp.study.study import Study


def record_study(study: Study, folder: Folder, team: Team) -> Context:
    """Check the checkpoints, record what the store lacks, and write its manifest."""
    if team.leads:
        logging.getLogger(__name__).info(study.preprocessing)
    sources, shards = Sources(study), Shards(folder.path / SHARDS)
    surveys = survey(sources, shards, team)
    own, doubtful = [surveys[task] for task in study.layout.tasks], []
    require_outputs(study.layout, own)
    if study.check:
        check_preprocessing(sources, shards, own[0])
        doubtful = check_rebuild(study, own)
    recording = Recording(sources, surveys, shards)
    recording.require_room()

    def context() -> Context:
        manifest = Manifest(
            scenario=study.layout.scenario,
            classes=study.layout.classes,
            names=study.layout.names,
            outputs=study.layout.outputs,
            seed=study.seed,
            tokens=study.tokens,
            dictionary=study.dictionary_settings,
            pairs=study.compared,
            analyses=[getattr(analysis, "name", analysis) for analysis in study.analyses],
            replay=study.replayed,
            preprocessing=study.preprocessing,
            sites=surveys[0].sites,
            studied=surveys[0].studied,
            checkpoints={index: found.info for index, found in surveys.items()},
            shards=dict(sorted(recording.entries().items())),
        )
        return Context(manifest, shards, sources)

    recording.record("test", team)
    if doubtful:
        check_order(context(), doubtful)
    if study.expected_accuracy is not None:
        check_logged(study, context().accuracy())
    recording.record("train", team)
    recorded = context()
    if team.leads:
        content, path = recorded.manifest.model_dump_json(indent=1).encode(), folder.path / MANIFEST
        if path.exists() and path.read_bytes() != content:
            folder.publish({})  # the results of the former study must not pass for this one's
        folder.write(MANIFEST, content)
    return recorded
