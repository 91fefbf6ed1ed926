"""Do the most blamed features come back in a run with another seed and other training images?

    python benchmarks/trust.py out/vit

Takes the folder of a finished run. Its stored features go through the whole pipeline twice, on
disjoint halves of the training images, and each run's features are matched against the other's.
"""

import tempfile
from pathlib import Path

import pandas as pd
import torch
import typer
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import cl_interp
from cl_interp.features.stability import STABLE, match


class Replayed(nn.Module):
    """A checkpoint's linear head, on its part of inputs that hold every checkpoint's features."""

    def __init__(self, context: cl_interp.Context, checkpoint: int) -> None:
        super().__init__()
        head = context.head(checkpoint)
        self.checkpoint, self.head = checkpoint, nn.Linear(*reversed(head.weight.shape))
        self.head.load_state_dict({"weight": head.weight, "bias": head.bias})

    def forward(self, features: Tensor) -> Tensor:
        """Logits."""
        return self.head(features[:, self.checkpoint])


def half_study(context: cl_interp.Context, half: int) -> cl_interp.Study:
    """The recorded study with every second training image, and a seed of its own."""
    layout = context.layout

    def split(task: int, name: str, rows: slice) -> TensorDataset:
        features = torch.stack([context.activations(s, task, name) for s in layout.tasks], 1)
        return TensorDataset(features[rows], context.rows(task, name).labels[rows])

    tasks = [
        cl_interp.Task(
            split(t, "train", slice(half, None, 2)), split(t, "test", slice(None)), classes
        )
        for t, classes in enumerate(layout.classes)
    ]
    heads = [Replayed(context, checkpoint) for checkpoint in layout.tasks]
    return cl_interp.Study(
        scenario=layout.scenario,
        tasks=tasks,
        checkpoints=heads,
        outputs=layout.outputs,
        analyses=[],
        seed=half,
    )


def scores(run: cl_interp.Result, other: cl_interp.Result, account: dict) -> dict[str, float]:
    """One old task's figures. Restorations are shares of the accuracy lost."""
    task = account["task"]
    ours, theirs = (
        x.features.query(f"task == {task} and checkpoint == after").set_index("feature")
        for x in (run, other)
    )
    blamed = ours.nlargest(10, "blame")
    matches = match(run.latents(task)[:, blamed.index.tolist()], other.latents(task))
    stable = (matches.stability > STABLE).numpy()
    same_fate = blamed.fate.to_numpy() == theirs.fate[matches.partner.tolist()].to_numpy()
    restored = run.tables["restoration"].query(
        f"task == {task} and edit == 'restore' and features == 10"
    )
    won = (restored.set_index("order").accuracy - account["accuracy_after"]) / account["lost"]
    return {
        "task": task,
        "lost": 100 * account["lost"],
        "stable": stable.sum(),
        "and same fate": (stable & same_fate).sum(),
        "|unexplained|": 100 * abs(account["causes"]["unexplained"]),
        "most firing": blamed.frequency.max(),
        **won,
    }


def main(folder: Path) -> None:
    """Print a row for each old task in each of the two runs, and the means."""
    context = cl_interp.Context.open(folder)
    with tempfile.TemporaryDirectory() as scratch:
        runs = [
            cl_interp.run(half_study(context, half), Path(scratch, str(half))) for half in (0, 1)
        ]
        table = pd.DataFrame(
            scores(run, other, account)
            for run, other in (runs, runs[::-1])
            for account in run.summary["accounts"]
        ).astype(float)
    table.loc["mean"] = table.mean()
    print(table.round(2).to_string())


if __name__ == "__main__":
    typer.run(main)
