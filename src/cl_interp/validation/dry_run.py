"""A dry run of each checkpoint on a few images. It is kept, so that a later run loads no model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from jaxtyping import Float, Int
from pydantic import BaseModel
from torch import Tensor

from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.devices import Team
from cl_interp.errors import InputError
from cl_interp.keys import code_key, file_key, key_of
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.models.depth import DEPTH, depth_sites
from cl_interp.models.model import MAX_WIDTH, Model, SiteInfo
from cl_interp.models.sites import FEATURES
from cl_interp.progress import progress
from cl_interp.store.manifest import CheckpointInfo
from cl_interp.store.shards import Shard, Shards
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

    model: str
    """The model's key."""
    head: str | None
    head_paths: list[str]
    notes: list[str]
    doubts: list[str]
    files: dict[str, str | None]
    """The key of each file that was read while the model was built."""


def dry_runs(loaded: LoadedStudy, shards: Shards, team: Team) -> dict[int, DryRun]:
    """Each checkpoint's dry run, by its id. Checkpoints whose sites differ in shape are refused."""
    current_key = cache(lambda name: file_key(Path(name)) if Path(name).is_file() else None)
    with team.leader_first():
        found = {
            id: _dry_run(loaded, shards, checkpoint, current_key)
            for id, checkpoint in progress(loaded.study.numbered.items(), "Checking", "checkpoints")
        }
    _require_same_sites(found[0], list(found.values()))
    return found


def _require_same_sites(first: DryRun, others: list[DryRun]) -> None:
    for site, info in first.sites.items():
        if info.width > MAX_WIDTH and site in first.studied:
            raise InputError(
                f"The site {site!r} has width {info.width}, and the limit is {MAX_WIDTH}. If it is "
                "a flattened map, name the layer that makes the map in `sites`."
            )
        for other in others:
            there = other.sites.get(site)
            if there is None or (there.width, there.positions) != (info.width, info.positions):
                raise InputError(
                    f"The site {site!r} has width {info.width} in {first.info.name} but "
                    f"{there.width if there else 'is absent'} in {other.info.name}. A backbone "
                    "whose width changes between checkpoints cannot be compared feature by "
                    "feature."
                )


def _dry_run(
    loaded: LoadedStudy, shards: Shards, checkpoint: Checkpoint, current_key: _FileKey
) -> DryRun:
    study, task, id = loaded.study, max(checkpoint.task, 0), checkpoint.id or 0
    sample = study.examples(task, "test").key(loaded.sample_rows(task)) or loaded.sample(task)
    asked = key_of(sample, study.head, study.axes, list(study.sites), code_key(__name__))
    # A classifier is fitted to the training images, so only fitting it again shows if it changed.
    recipe = checkpoint.recipe() if isinstance(study.classifier, str) else None
    key = key_of(recipe, asked, study.layout.choices(task, task))

    known = _Provenance(**shards.read(key).meta) if recipe and key in shards else None
    if not (
        known
        and all(current_key(name) == then for name, then in known.files.items())
        and key_of(known.model, asked) in shards
        and (known.head is None or known.head in shards)
    ):
        with files_touched() as touched:
            model = loaded.model(id)
        with loaded.error_context(id):
            identity = model_key(model, shards)
            shards.cached(key_of(identity, asked), lambda: _run_sample(model, loaded, task))
            head = _store_head(model, identity, shards)
        paths = map(str, touched | defining_files(model.model)) if recipe else ()
        files = {path: current_key(path) for path in paths}
        known = _Provenance(
            model=identity,
            head=head,
            head_paths=model.head_paths,
            notes=list(loaded.notes[id]),
            doubts=list(loaded.doubts[id]),
            files=files,
        )
        if recipe:
            shards.write(key, Shard(meta=known.model_dump()))

    info = CheckpointInfo(
        name=checkpoint.name,
        key=known.model,
        head=known.head,
        head_paths=known.head_paths,
        notes=known.notes,
        task=checkpoint.task,
        step=checkpoint.step,
    )
    shard = shards.read(key_of(known.model, asked))
    sites = _Sites(**shard.meta)
    return DryRun(info, sites.recorded, sites.studied, known.doubts, **shard.tensors)


def _store_head(model: Model, identity: str, shards: Shards) -> str | None:
    """The key of the shard that holds the model's head, if that is affine or cosine."""
    if (head := model.head) is None:
        return None
    shard = Shard({"weight": head.weight, "bias": head.bias}, {"cosine": head.cosine})
    shards.cached(key := key_of(identity, "head"), lambda: shard)
    return key


@torch.no_grad()
def _run_sample(model: Model, loaded: LoadedStudy, task: int) -> Shard:
    expanded = (depth_sites(model) if site == DEPTH else [site] for site in loaded.study.sites)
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
    logits = torch.cat([model.logits(batch) for batch in inputs.split(model.batch_size)])
    return Shard({"logits": logits.float(), "labels": labels}, sites.model_dump())
