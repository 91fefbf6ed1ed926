"""Running some checkpoints on one chunk of inputs, and keeping what the store holds of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from cl_interp.models.model import Model, Outputs, require_finite
from cl_interp.recording.precision import for_storage, run_reduced
from cl_interp.store import positions
from cl_interp.store.manifest import LOGITS
from cl_interp.store.shards import Shard


@dataclass
class Collected:
    """One checkpoint's logits and stored positions, batch by batch."""

    chosen: Mapping[str, Int[Tensor, "image stored"]]
    """The positions to keep at each site."""
    pooled: bool
    """Whether to keep their mean instead."""
    parts: dict[str, list[Tensor]] = field(default_factory=dict)
    sums: dict[str, Tensor] = field(default_factory=dict)

    def add(self, rows: slice, outputs: Outputs) -> None:
        """Take in the next batch."""
        logits, cache = outputs
        self.parts.setdefault(LOGITS, []).append(logits)
        for site, chosen in self.chosen.items():
            h = cache[site]
            self.sums[site] = h.sum(0).double() + self.sums.get(site, 0)
            if chosen.shape[1] < h.shape[1]:
                h = h.mean(1, keepdim=True) if self.pooled else positions.gather(h, chosen[rows])
            self.parts.setdefault(site, []).append(h)

    def shards(self, precision: str) -> dict[str, Shard]:
        """A shard for each site, and one for the logits."""
        logits = torch.cat(self.parts[LOGITS]).float()
        made = {LOGITS: Shard({"values": logits})}
        for site, chosen in self.chosen.items():
            require_finite(self.sums[site], f"the site {site!r}")
            values = for_storage(torch.cat(self.parts[site]), precision)
            tensors = {"values": values, "sum": self.sums[site]}
            made[site] = Shard(tensors if self.pooled else tensors | {"positions": chosen.int()})
        require_finite(logits.clamp_min(0), "its logits")
        return made


@torch.no_grad()
def run_together(
    models: Mapping[int, Model],
    starts: Mapping[int, str],
    inputs: Tensor,
    collected: Mapping[int, Collected],
    precision: str,
) -> None:
    """Run the first of `models` on the inputs, and each other from its site in `starts`, up to
    which it is equal to the first."""
    (index, leader), *others = models.items()
    sites = list(collected[index].chosen)
    for first in range(0, len(inputs), leader.batch_size):
        rows = slice(first, first + leader.batch_size)
        batch = inputs[rows].to(memory_format=leader.fastest_format)
        wanted = list(dict.fromkeys([*sites, *starts.values()]))
        outputs = run_reduced(leader, precision, partial(leader.run, batch, wanted))
        collected[index].add(rows, outputs)
        for other, model in others:
            run = partial(_continued, model, starts[other], outputs[1], sites)
            collected[other].add(rows, run_reduced(model, precision, run))


def _continued(model: Model, start: str, cache: dict[str, Tensor], sites: list[str]) -> Outputs:
    """`cache` is in the order run, so the sites up to `start` are this model's too."""
    order = list(cache)
    shared = {site: cache[site] for site in order[: order.index(start) + 1]}
    logits, own = model.run_from(start, cache[start], [x for x in sites if x not in shared])
    return logits, shared | own
