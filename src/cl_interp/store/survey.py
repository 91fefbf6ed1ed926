"""A first look at each checkpoint, kept so that a later run need load no model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from cl_interp.devices import Team
from cl_interp.errors import InputError
from cl_interp.keys import file_key, key_of, source_key
from cl_interp.models.depth import DEPTH, depth_sites
from cl_interp.models.network import MAX_WIDTH, Network, require_finite
from cl_interp.models.sites import FEATURES, grid_of
from cl_interp.progress import progress
from cl_interp.store.manifest import FORMAT, CheckpointInfo, SiteInfo
from cl_interp.store.provenance import defining_files, files_touched, model_key
from cl_interp.store.shards import Shard, Shards
from cl_interp.store.sources import Sources


@dataclass(frozen=True)
class Survey:
    """What one checkpoint is, and how it does on a sample of the task that it just learned."""

    info: CheckpointInfo
    sites: dict[str, SiteInfo]
    studied: list[str]
    logits: Tensor
    labels: Tensor


def survey(sources: Sources, shards: Shards, team: Team) -> dict[int, Survey]:
    """Survey every checkpoint, and refuse a series whose sites do not line up."""
    study = sources.study
    indices = [*study.layout.tasks, *([-1] if study.initial is not None else [])]
    content = cache(lambda name: Path(name).is_file() and file_key(Path(name)))
    surveys = {}
    for _ in team.leader_first():
        for index in progress(indices, "Checking", "checkpoints"):
            surveys[index] = _survey(sources, shards, index, content)
    first = surveys[0]
    for site, info in first.sites.items():
        if info.width > MAX_WIDTH and site in first.studied:
            raise InputError(
                f"The site {site!r} has width {info.width}, and the limit is {MAX_WIDTH}. If it is "
                "a flattened map, name the layer that makes the map in `sites`."
            )
    for other in surveys.values():
        for site, info in first.sites.items():
            there = other.sites.get(site)
            if there is None or (there.width, there.positions) != (info.width, info.positions):
                raise InputError(
                    f"The site {site!r} has width {info.width} in {first.info.name} but "
                    f"{there.width if there else 'is absent'} in {other.info.name}. A backbone "
                    "whose width changes between checkpoints cannot be compared feature by "
                    "feature."
                )
    return surveys


def _survey(
    sources: Sources, shards: Shards, index: int, content: Callable[[str], str | bool]
) -> Survey:
    study, task = sources.study, max(index, 0)
    checkpoint = study.checkpoint(index)
    data = study.examples(task, "test").key(sources.sample_rows(task)) or sources.sample(task)
    code = [source_key(Path(__file__).parents[1] / name) for name in ("checkpoints", "models")]
    asked = key_of(FORMAT, code, data, study.head, list(study.sites))
    recipe = checkpoint.recipe()
    key = key_of(recipe, asked, study.layout.choices(task, task))

    def current(shard: Shard) -> bool:
        head, files = shard.meta["head"], shard.meta["files"]
        same = all(content(name) == then for name, then in files.items())
        return same and (head is None or head in shards)

    if recipe is None or key not in shards or not current(shard := shards.read(key)):
        with files_touched() as touched:
            network = sources.network(index)
        touched |= defining_files(network.model)
        with sources.blaming(index):
            shard = _look(network, sources, shards, task, asked)
        files = {str(path): content(str(path)) for path in touched} if recipe else {}
        shard = Shard(shard.tensors, shard.meta | {"files": files, "notes": sources.notes[index]})
        if recipe:
            shards.write(key, shard)
    meta = shard.meta
    info = CheckpointInfo(
        name=checkpoint.name, key=meta["key"], head=meta["head"], notes=meta["notes"]
    )
    sites = {site: SiteInfo(**values) for site, values in meta["sites"].items()}
    return Survey(info, sites, meta["studied"], shard.tensors["logits"], shard.tensors["labels"])


@torch.no_grad()
def _look(network: Network, sources: Sources, shards: Shards, task: int, asked: str) -> Shard:
    key = model_key(network, shards)
    head_key = key_of(key, "head") if network.head else None
    if network.head and head_key and head_key not in shards:
        weight, bias, cosine = vars(network.head).values()
        shards.write(head_key, Shard({"weight": weight, "bias": bias}, {"cosine": cosine}))

    def look() -> Shard:
        expanded = (depth_sites(network) if s == DEPTH else [s] for s in sources.study.sites)
        studied = list(dict.fromkeys(site for sites in expanded for site in sites))
        sites = {}
        _, activations = network.run(network.probe, [*dict.fromkeys([*studied, FEATURES])])
        for site, h in activations.items():
            require_finite(h, f"the site {site!r}")
            sites[site] = {
                "positions": h.shape[1],
                "width": h.shape[2],
                "grid": grid_of(network.shape(site)),
                "cuts": network.readout(site) is not None,
            }
        ordered = [site for site in sites if site in studied]  # as they ran: shallow to deep
        inputs, labels = sources.sample(task)
        logits = torch.cat([network.logits(x) for x in inputs.split(network.batch_size)])
        return Shard(
            {"logits": logits.float(), "labels": labels}, {"sites": sites, "studied": ordered}
        )

    seen = shards.cached(key_of(key, asked), look)
    return Shard(seen.tensors, seen.meta | {"key": key, "head": head_key})
