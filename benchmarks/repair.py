"""How much of the gap between a run's head and a full-data probe each repair closes.

The rivals are tuned on training images that they are not fitted to, which no real learner would
have. Those "at equal memory" also get as many more old images as would fill what repair keeps.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

import cl_interp
from cl_interp.analyses import probes
from cl_interp.analyses.probes.logistic import fit_standardised_probe
from cl_interp.analyses.samples import per_class
from cl_interp.models.readouts import Head

PENALTIES = [10.0**n for n in range(-4, 3)]
TUNING = 100
"""Images of each class."""


def extra_bytes(context: cl_interp.Context, history: int) -> int:
    """What repair keeps beside the buffer: earlier networks, and each class's means and
    covariance."""
    weights = sum(x.nbytes for x in context.network(0).model.state_dict().values())
    width, classes = context.width(0), sum(map(len, context.layout.classes))
    return history * weights + 4 * classes * width * (history + 1 + width)


class Heads:
    """Heads for the last checkpoint of a class-incremental run."""

    def __init__(self, context: cl_interp.Context) -> None:
        self.context, tasks = context, context.layout.tasks
        self.last = last = tasks[-1]
        self.features = torch.cat([context.activations(last, task, "train") for task in tasks])
        self.targets = torch.cat([context.rows(task, "train").targets for task in tasks])
        self.newest = torch.isin(self.targets, context.layout.columns(last))
        replayed = torch.cat([context.replayed(last, task) for task in tasks])
        self.kept = int(replayed.sum()) // len(self.targets[replayed].unique())
        self.tuning = self.some(TUNING, ~replayed)
        self.buffer = replayed | self.some(self.kept, self.newest & ~self.tuning)

    def some(self, count: int, among: Tensor) -> Tensor:
        return per_class(self.targets, count, among, self.context.seed)

    def best(self, heads: list[Head]) -> Head:
        h, y = self.features[self.tuning], self.targets[self.tuning]
        return max(heads, key=lambda head: int((head(h).argmax(1) == y).sum()))

    def offsets(self, head: Head) -> list[Head]:
        """The head with one offset on the newest task's logits, over their whole range."""
        newest = torch.zeros_like(head.bias).index_fill(0, self.targets[self.newest].unique(), 1)
        reach = 4 * float(head(self.features[self.tuning]).std())
        return [
            Head(head.weight, head.bias + x * newest) for x in torch.linspace(-reach, reach, 81)
        ]

    def probe(self, *samples: Tensor) -> Head:
        """The best sample, penalty and offset."""
        fitted = (
            fit_standardised_probe(self.features[x], self.targets[x], c=c)
            for x in samples
            for c in PENALTIES
        )
        return self.best([self.best(self.offsets(head)) for head in fitted])

    def at_equal_memory(self, history: int) -> tuple[Head, int]:
        image = self.context.inputs(0, "train", [0]).numel()  # One byte a value.
        count = (
            extra_bytes(self.context, history) // image // len(self.targets[~self.newest].unique())
        )
        fresh = self.some(count, ~self.buffer & ~self.tuning)
        return self.probe(fresh, fresh | self.buffer), count

    def accuracy(self, head: Head) -> float:
        def on(task: int) -> float:
            logits = head(self.context.activations(self.last, task, "test"))
            picked = self.context.layout.predict(logits, task, self.last)
            return float((picked == self.context.rows(task, "test").targets).double().mean())

        return fmean(map(on, self.context.layout.tasks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run", type=Path, help="a class-incremental run from examples/split_cifar/train.py"
    )
    run = parser.parse_args().run
    heads = Heads(context := cl_interp.record(run / "study.toml", run / "out"))
    own = context.head(heads.last)
    found = {
        "the network's head": own,
        "the same, with a tuned offset": heads.best(heads.offsets(own)),
        "tuned probe on the buffer": heads.probe(heads.buffer),
    }
    for history in (1, 4):
        rival, images = heads.at_equal_memory(history)
        megabytes = extra_bytes(context, history) / 1e6
        found[f"repaired, history={history} ({megabytes:.2f} MB)"] = probes.repair(
            context, history=history
        )
        found[f"tuned probe at equal memory (+{images} a class)"] = rival
    found["probe on all the data"] = fit_standardised_probe(heads.features, heads.targets)
    scores = {name: heads.accuracy(head) for name, head in found.items()}
    low, *_, high = scores.values()
    for name, score in scores.items():
        print(f"{name:48}{score:7.1%}{(score - low) / (high - low):6.0%} of the gap")


if __name__ == "__main__":
    main()
