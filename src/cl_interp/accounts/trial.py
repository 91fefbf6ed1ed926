"""What is measured on test images: every mixture, restoration and rotation, image by image."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cl_interp.accounts.ranking import Ranking
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.pair import Pair
from cl_interp.features.account import Side, mixtures
from cl_interp.features.alignment import best_rotation
from cl_interp.features.blame import margin_gradients, support
from cl_interp.features.restoration import rankings, restored
from cl_interp.models.readouts import Readout


@dataclass(frozen=True)
class Edit:
    """Restore the first `count` features of an order in the later checkpoint, or "damage" them in
    the earlier one."""

    kind: str
    order: str
    count: int
    features: Tensor


def edits(pair: Pair, ranking: Ranking) -> list[Edit]:
    """The edits to try. At an inner site each costs a pass through the network, so there are
    fewer."""
    inner = pair.info.positions > 1
    counts = (3, 10, 30) if inner else (1, 2, 3, 5, 10, 20, 50, 100)
    orders = rankings(ranking.blame[-1], ranking.variance, 1 if inner else 10, pair.context.seed)
    orders.append(("own", ranking.blame_own[-1].argsort(descending=True, stable=True)))
    return [
        Edit(kind, name, count, order[:count])
        for kind in ("restore", "damage")
        for count in sorted({min(count, len(ranking.variance)) for count in counts} - {0})
        for name, order in orders
    ]


@torch.no_grad()
def try_out(
    pair: Pair, fits: Sequence[Dictionary], ranked: Sequence[Ranking], readouts: dict[int, Readout]
) -> dict[str, Tensor]:
    """One pass over the old task's test images. Each result's first axis is the image."""
    context, (a, b) = pair.context, pair.ends
    targets = context.rows(pair.task, "test").targets.to(context.device)
    choices = {s: context.layout.choices(pair.task, s).to(context.device) for s in pair.ends}
    size = fits[0].size
    tried = edits(pair, ranked[0].first(size)) if readouts else []
    images = pair.select([pair.task], "train", 2**14)
    rotation = best_rotation(*(pair.stored(s, "train", images).flatten(0, 1) for s in (b, a)))
    results = defaultdict(list)

    def judge(checkpoint: int, among: int, targets: Tensor) -> Callable[[Tensor], Tensor]:
        columns = choices[among]
        return lambda h: columns[readouts[checkpoint](h)[:, columns].argmax(1)] == targets

    for rows, h in pair.whole("test", torch.arange(len(targets)), pair.ends):
        y, found = targets[rows], {}
        latents = [fit.encode(h[a], h[b]) for fit in fits]
        for n, (fit, ranking, z) in enumerate(zip(fits, ranked, latents, strict=True)):
            if n < 3:
                found[f"latents {n}"] = z[..., : fit.size].mean(1)
            if readouts and n:  # the account is drawn up by the halves, and by any rival
                sides = (
                    Side(h[s], pair.means[s], fit.directions[end], judge(s, a, y))
                    for end, s in ((0, a), (-1, b))
                )
                found[f"mixtures {n}"] = mixtures(z - ranking.mean, *sides).movedim(-1, 0)
        z, phi = latents[0], {a: fits[0].directions[0], b: fits[0].directions[-1]}
        centred = torch.stack([h[s] - pair.means[s] for s in (a, b)], 1)
        residual = centred - torch.stack([(z - ranked[0].mean) @ phi[s] for s in (a, b)], 1)
        found["energy"], found["error"] = (x.square().sum((2, 3)) for x in (centred, residual))
        z, phi = z[..., :size], {s: directions[:size] for s, directions in phi.items()}
        found["firing"] = (z > 0).float().mean(1)
        if readouts:
            g = {s: margin_gradients(readouts[s], h[s], y, choices[s])[0] for s in (a, b)}
            found["blame"] = support(z, phi[a], g[a]) - support(z, phi[b], g[b])
            found["aligned"] = judge(a, a, y)(centred[:, 1] @ rotation + pair.means[a])
            spliced = (judge(s, s, y)(h[s] - residual[:, end]) for end, s in enumerate((a, b)))
            found["spliced"] = torch.stack(list(spliced), 1)
            outcomes = [y.new_zeros(len(y), 0, dtype=torch.bool)]
            for edit in tried:
                here, there = (b, a) if edit.kind == "restore" else (a, b)
                edited = restored(h[here], z, phi[here], phi[there], edit.features)
                outcomes.append(judge(here, here, y)(edited)[:, None])
            found["edits"] = torch.cat(outcomes, 1)
        for name, values in found.items():
            results[name].append(values.cpu())
    return {name: torch.cat(parts) for name, parts in results.items()}
