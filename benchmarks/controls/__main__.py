"""Run every control on pretrained networks that were fine-tuned on CIFAR-100's superclasses.

    python -m benchmarks.controls --out out/controls [--network dinov2] [--data FOLDER]

The networks and the runs are kept in `--out`, so the command resumes.
"""

from pathlib import Path
from statistics import fmean

import pandas as pd
import torch
import typer

from benchmarks.controls import concepts, networks
from benchmarks.controls.checks import Controls, Figures
from benchmarks.controls.recording import Recording, Split

SAE_SIZES = [(32, 2), (64, 2), (64, 4), (128, 4), (128, 8), (256, 8), (512, 16)]
"""The (latents, k) tried for sae-lens. It gets whichever is best on the test images."""


def recordings(name: str, data: str, out: Path) -> tuple[Recording, Recording, list[int]]:
    """A network's real recording, the one after its erasure, and the erased fine classes."""
    saved = networks.prepare(name, data, out)
    train, test = (
        Split(*(saved[f"{split}/{key}"] for key in ("features", "label", "fine")))
        for split in networks.SPLITS
    )
    weights = saved["weight"].expand(train.features.shape[1], -1, -1)
    real = Recording(train, test, weights, saved["bias"], networks.CLASSES)
    erased = real.with_later(
        lambda split: saved[f"{'train' if split is train else 'test'}/erased_features"]
    )
    return real, erased, saved["erased"].tolist()


def detection(controls: Controls) -> Figures:
    """The best single detector's mean F1, for the first task's fine classes and for all tasks'."""
    recording, tasks = controls.recording, controls.recording.tasks

    def scores(detectors: concepts.Detectors) -> list[float]:
        return [concepts.mean_f1(detectors, recording, task) for task in tasks]

    tuned = torch.tensor([scores(concepts.sae_lens_topk(recording, *x)) for x in SAE_SIZES])
    found = {
        "features": scores(concepts.features(controls.run("real", recording))),
        "neurons": [concepts.mean_f1(concepts.neurons(t), recording, t) for t in tasks],
        "sae-lens TopK": tuned.amax(0).tolist(),
        "supervised probe": [
            concepts.mean_f1(concepts.supervised_probe(recording, t), recording, t) for t in tasks
        ],
    }
    return {f"F1, first task: {name}": x[0] for name, x in found.items()} | {
        f"F1, all tasks: {name}": fmean(x) for name, x in found.items()
    }


def main(
    out: Path = typer.Option(),  # noqa: B008
    data: str = "uoft-cs/cifar100",
    network: list[str] = list(networks.SETTINGS),  # noqa: B006
) -> None:
    """Print a column of figures for each network."""
    table = {}
    for name in network:
        real, erased, classes = recordings(name, data, out)
        controls = Controls(real, out / name / "runs")
        table[name] = controls.real() | detection(controls) | controls.recurrence()
        table[name] |= controls.erasure(erased, classes) | controls.noise() | controls.causes()
        table[name] |= controls.invariance() | controls.fates()
        print(pd.DataFrame(table).round(3).to_string(), flush=True)


if __name__ == "__main__":
    typer.run(main)
