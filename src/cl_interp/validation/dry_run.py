"""A dry run of each checkpoint on a few images. It is kept, so that a later run loads no model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from jaxtyping import Float, Int
from pydantic import BaseModel
from torch import Tensor

from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.checkpoints.prompts import prompt_keys
from cl_interp.devices import Team
from cl_interp.errors import InputError
from cl_interp.keys import code_key, file_key, key_of
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.models.depth import DEPTH, depth_sites
from cl_interp.models.model import MAX_WIDTH, Model, SiteInfo
from cl_interp.models.readouts import Head
from cl_interp.models.sites import FEATURES
from cl_interp.progress import progress
from cl_interp.store.manifest import CheckpointInfo
from cl_interp.store.shards import Shard, Shards
from cl_interp.study.study import HEAD, Study
from cl_interp.validation.provenance import defining_files, files_touched, model_key

_FileKey = Callable[[str], str | None]


@dataclass(frozen=True)
class DryRun:
    """What one checkpoint is, and how it does on a sample of the task that it was learning."""

    info: CheckpointInfo
    sites: dict[str, SiteInfo]
    studied: list[str]
    """The sites that the study asks for, from shallow to deep."""
    doubts: list[str]
    """Reasons why it may not be the model that was trained."""
    logits: Float[Tensor, "image output"]
    labels: Int[Tensor, " image"]


class _Sites(BaseModel):
    recorded: dict[str, SiteInfo]
    studied: list[str]


class _Provenance(BaseModel):
    """What loading a checkpoint gave, and what that depended on."""

    info: CheckpointInfo
    doubts: list[str]
    files: dict[str, str | None]
    """The key of each file that was read while the model was built."""


def dry_runs(loaded: LoadedStudy, shards: Shards, team: Team) -> dict[int, DryRun]:
    """Each checkpoint's dry run, by its id. All have the same `sites`: each at its widest."""
    current_key = cache(lambda name: file_key(Path(name)) if Path(name).is_file() else None)
    found: dict[int, DryRun] = {}
    with team.leader_first():
        for id, checkpoint in progress(loaded.study.numbered.items(), "Checking", "checkpoints"):
            sites = found[0].studied if found else loaded.study.sites  # "depth" is the first's
            found[id] = _dry_run(loaded, shards, checkpoint, sites, current_key)
    shared = {site: _shared_site(site, found) for site in found[0].sites}
    return {id: replace(dry_run, sites=shared) for id, dry_run in found.items()}


def _shared_site(site: str, dry_runs: dict[int, DryRun]) -> SiteInfo:
    first, info = dry_runs[0], dry_runs[0].sites[site]
    for other in dry_runs.values():
        if other.sites[site].positions != info.positions:
            raise InputError(
                f"The site {site!r} has {info.positions} positions in {first.info.name} but "
                f"{other.sites[site].positions} in {other.info.name}, so they cannot be compared "
                'position by position. Study "features", or a site before any tokens are added.'
            )
    trained = [dry_run.sites[site] for id, dry_run in dry_runs.items() if id >= 0]
    width = max(x.width for x in trained)
    if width > MAX_WIDTH and site in first.studied:
        raise InputError(
            f"The site {site!r} has width {width}, and the limit is {MAX_WIDTH}. If it is a "
            "flattened map, name the layer that makes the map in `sites`."
        )
    return info.model_copy(update={"width": width, "cuts": all(x.cuts for x in trained)})


def _dry_run(
    loaded: LoadedStudy,
    shards: Shards,
    checkpoint: Checkpoint,
    sites: Sequence[str],
    current_key: _FileKey,
) -> DryRun:
    study, task, id = loaded.study, max(checkpoint.task, 0), checkpoint.id or 0
    sample = study.examples(task, "test").key(loaded.sample_rows(task)) or loaded.sample(task)
    asked = key_of(sample, study.head, study.axes, list(sites), code_key(__name__))
    recipe = _recipe(study, checkpoint)
    key = key_of(recipe, asked, study.layout.choices(task, task))

    known = _Provenance(**shards.read(key).meta) if recipe and key in shards else None
    if not (
        known
        and all(current_key(name) == then for name, then in known.files.items())
        and key_of(known.info.key, asked) in shards
        and all(x in shards for x in (known.info.head, known.info.unused_head) if x)
    ):
        with files_touched() as touched:
            predictor, model = loaded.predictor(id), loaded.model(id)
        with loaded.error_context(id), torch.random.fork_rng(devices=[]):
            identity = model_key(model, shards)
            shards.cached(key_of(identity, asked), lambda: _run_sample(model, loaded, task, sites))
            info = CheckpointInfo(
                name="",
                key=identity,
                kind=type(model.model).__name__,
                head=_store_head(predictor.head(), shards),
                unused_head=_store_head(predictor.unused_head(), shards),
                head_paths=model.head_paths,
                notes=predictor.notes(),
                per_image=model.per_image,
                told_task=predictor.told_task,
                prompt_keys=prompt_keys(model.model, study.prompt_keys),
            )
        paths = map(str, touched | defining_files(model.model)) if recipe else ()
        files = {path: current_key(path) for path in paths}
        known = _Provenance(info=info, doubts=list(predictor.loaded.doubts), files=files)
        if recipe:
            shards.write(key, Shard(meta=known.model_dump()))

    shard = shards.read(key_of(known.info.key, asked))
    found = _Sites(**shard.meta)
    widths = {site: x.width for site, x in found.recorded.items()}
    own = {"name": checkpoint.name, "task": checkpoint.task, "step": checkpoint.step}
    outputs = shard.tensors["logits"].shape[1] if study.layout.vocabulary else None
    info = known.info.model_copy(update=own | {"widths": widths, "outputs": outputs})
    return DryRun(info, found.recorded, found.studied, known.doubts, **shard.tensors)


def _recipe(study: Study, checkpoint: Checkpoint) -> str | None:
    """A key of all that the checkpoint's predictions follow from, or None if only loading it can
    tell. A classifier of the user's may read anything."""
    if callable(study.classifier) or (recipe := checkpoint.recipe()) is None:
        return None
    fitted_to: list = []
    if study.classifier != HEAD:
        splits = [study.examples(task, "train") for task in range(max(checkpoint.task, 0) + 1)]
        if None in (contents := [split.content_key for split in splits]):
            return None
        fitted_to = [contents, study.prototypes, study.exemplars(max(checkpoint.task, 0))]
    layout = study.layout
    columns = [layout.columns(task) for task in layout.tasks]
    method = study.classifier, study.corrections, study.forward_args, study.prompt_keys
    return key_of(recipe, method, fitted_to, layout.scenario, columns)


def _store_head(head: Head | None, shards: Shards) -> str | None:
    """The key of the shard that holds a head, if there is one."""
    if head is None:
        return None
    return shards.keep(Shard({"weight": head.weight, "bias": head.bias}, {"cosine": head.cosine}))


@torch.no_grad()
def _run_sample(model: Model, loaded: LoadedStudy, task: int, wanted: Sequence[str]) -> Shard:
    expanded = (depth_sites(model) if site == DEPTH else [site] for site in wanted)
    asked = [site for sites in expanded for site in sites]
    _, in_order_run = model.run(model.example_inputs, [*dict.fromkeys([*asked, FEATURES])])
    if strays := sorted(loaded.study.axes.keys() - in_order_run.keys()):
        raise InputError(
            f"`axes` has {strays[0]!r}, which is not among the sites, {list(in_order_run)}."
        )
    sites = _Sites(
        recorded={site: model.site_info(site) for site in in_order_run},
        studied=[site for site in in_order_run if site in asked],
    )
    inputs, labels = loaded.sample(task)
    if loaded.study.layout.vocabulary:  # Of a language model's logits, only the number is kept.
        return Shard({"logits": model.example_logits[:0], "labels": labels[:0]}, sites.model_dump())
    logits = torch.cat([model.logits(batch) for batch in inputs.split(model.batch_size)])
    return Shard({"logits": logits.float(), "labels": labels}, sites.model_dump())
