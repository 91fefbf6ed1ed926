"""The controls. Each runs the default pipeline on a recording, and returns named figures."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import cl_interp
from benchmarks.controls import concepts, plantings
from benchmarks.controls.recording import Recording
from cl_interp.accounts.account import account_of
from cl_interp.accounts.pair import pairs_at
from cl_interp.features.account import Account
from cl_interp.features.stability import STABLE, match
from cl_interp.store.site import studied_sites
from crosscoders import Crosscoder

Figures = dict[str, Any]
RESCALE = 0.05
USED = 0.01
"""A feature is matched between runs only if it fires on this share of the old task's images."""


class Controls:
    """Keeps its runs in a folder, so that one which two controls need is made once."""

    def __init__(self, recording: Recording, folder: Path) -> None:
        self.recording, self.folder = recording, folder

    def run(self, name: str, recording: Recording, **settings: Any) -> cl_interp.Result:
        """The whole pipeline."""
        return cl_interp.run(recording.study(**settings), self.folder / name)

    def real(self) -> Figures:
        """The real run: what the first task lost, and what restoring ten features wins back."""
        result = self.run("real", self.recording)
        account, quality = result.summary["accounts"][0], result.tables["dictionaries"].iloc[0]
        gains = result.tables["specificity"].query("task == 0")
        return {
            "points lost": 100 * account["lost"],
            **{f"{cause}, points": 100 * x for cause, x in account["causes"].items() if x},
            "features": quality.features,
            "stable features": quality.stable,
            "share of the loss covered": account["covered"] / account["lost"],
            **{f"share restored: {order}": x for order, x in _restored(result).items()},
            "one restored, points gained where it fires": 100 * gains.accuracy_gain_firing.mean(),
            "one restored, points gained elsewhere": 100 * gains.accuracy_gain_elsewhere.mean(),
        }

    def recurrence(self) -> Figures:
        """Two runs with other seeds, on disjoint halves of the training images: the worse one."""
        train = self.recording.train
        halves = [replace(self.recording, train=train.rows(slice(n, None, 2))) for n in range(2)]
        runs = [self.run(f"half {n}", half, seed=n + 1) for n, half in enumerate(halves)]
        recurring, firing = [], []
        for run, other in (runs, runs[::-1]):
            blamed = most_blamed(run)
            matches = match(run.latents(0)[:, blamed.feature.tolist()], other.latents(0))
            recurring.append(int((matches.stability > STABLE).sum()))
            firing.append(blamed.frequency.median())
        whole = most_blamed(self.run("real", self.recording)).frequency.median()
        return {
            "of the ten most blamed, recur": min(recurring),
            "their median fires on": whole,
            "their median fires on, with half of the images": max(firing),
        }

    def erasure(self, erased: Recording, classes: list[int]) -> Figures:
        """For each erased fine class, the best F1 among the five most blamed features."""
        result = self.run("erased", erased)
        detectors = concepts.features(result, most_blamed(result, 5).feature.tolist())
        splits = [erased.of_task(x, 0) for x in (erased.train, erased.test)]
        ours = concepts.best_f1(detectors, *splits)
        probe = concepts.best_f1(concepts.supervised_probe(erased, 0), *splits)
        return {
            f"erased class {number + 1}, F1{whose}": scores[label]
            for whose, scores in {"": ours, " of a supervised probe": probe}.items()
            for number, label in enumerate(classes)
        }

    def noise(self) -> Figures:
        """Data with no features, and a checkpoint with no information."""
        noise = self.run("gaussian", plantings.gaussian(self.recording)).tables["dictionaries"]
        shuffled = self.run("shuffled", plantings.shuffled(self.recording))
        return {
            "Gaussian data: features listed": noise.features.iloc[0],
            "Gaussian data: stable features": noise.stable.iloc[0],
            "shuffled checkpoint: share restored": _restored(shuffled)["blame"],
        }

    def causes(self) -> Figures:
        """Planted causes, and a map that must change nothing. These need no dictionary."""
        recording = self.recording
        turned = _account(plantings.turned_rigidly(recording))
        removed = _account(plantings.span_removed(recording))
        matrix = plantings.invertible(recording.weights.shape[2])
        plain, mapped = (
            _account(plantings.ends(recording)),
            _account(plantings.mapped(recording, matrix)),
        )
        moved = abs(mapped.degradation.value - plain.degradation.value)
        return {
            "rigid turn: share that is drift": turned.drift.value / turned.lost.value,
            "span removed: share that is degradation": removed.degradation.value
            / removed.lost.value,
            "invertible map: points that degradation moves": 100 * moved,
        }

    def invariance(self) -> Figures:
        """Another unit for the later layer, and one outlying training image.

        Rounding sends a fit down another path, as another seed does. So the rescaled layer is
        measured with the same features, and also with a new dictionary, beside another seed's.
        """
        ends = plantings.ends(self.recording)
        smaller = plantings.mapped(self.recording, RESCALE * torch.eye(ends.weights.shape[2]))
        plain, outlier = self.run("ends", ends), self.run("outlier", plantings.with_outlier(ends))
        coder, units = plain.dictionary(0).coder, torch.tensor([[1.0], [RESCALE]])
        same = Crosscoder(
            coder.encoder / units, coder.bias, coder.directions * units, coder.offset * units
        )
        same.save_pretrained(path := self.folder / "rescaled dictionary")
        others = {
            "rescaled layer, same features": self.run("same", smaller, dictionary={"path": path}),
            "rescaled layer, new dictionary": self.run("rescaled", smaller),
            "outlying image, new dictionary": outlier,
            "another seed": self.run("reseeded", ends, seed=1),
        }
        causes = [pd.Series(run.summary["accounts"][0]["causes"]) for run in (plain, outlier)]
        return {
            **{f"{name}: fates changed": _fates_changed(plain, x) for name, x in others.items()},
            "outlying image: points that a cause moves": 100 * (causes[0] - causes[1]).abs().max(),
        }

    def fates(self) -> Figures:
        """Fading and turning, planted in a dictionary other than the one that measures."""
        right = {"deleted": ("faded", "deleted"), "shrunk": ("faded",), "turned": ("misaligned",)}
        figures = {}
        for how, names in right.items():
            result = self.run(how, plantings.features_changed(self.recording, how))
            figures[f"features {how}: share with the right fate"] = (
                most_blamed(result).fate.isin(names).mean()
            )
        return figures


def most_blamed(result: cl_interp.Result, count: int = 10) -> pd.DataFrame:
    """The first task's most blamed features, at the last checkpoint."""
    return result.features.query("task == 0 and checkpoint == after").nlargest(count, "blame")


def _account(recording: Recording) -> Account:
    with tempfile.TemporaryDirectory() as folder:
        return account_of(pairs_at(studied_sites(cl_interp.record(recording.study(), folder)))[0])[
            0
        ]


def _restored(result: cl_interp.Result) -> pd.Series:
    """The share of the first task's loss that ten features win back, in each order."""
    account = result.summary["accounts"][0]
    rows = result.tables["restoration"].query("task == 0 and edit == 'restore' and features <= 10")
    accuracy = rows.pivot(index="features", columns="order", values="accuracy").iloc[-1]
    return (accuracy - account["accuracy_after"]) / account["lost"]


def _fates_changed(first: cl_interp.Result, second: cl_interp.Result) -> float:
    """The share of the first run's stable features whose match in the second has another fate."""
    ours, theirs = (
        x.features.query("checkpoint == after").set_index("feature") for x in (first, second)
    )
    ours = ours[(ours.stability > STABLE) & (ours.frequency > USED)]
    partners = match(first.latents(0)[:, ours.index.tolist()], second.latents(0)).partner
    return float((ours.fate.to_numpy() != theirs.fate[partners.tolist()].to_numpy()).mean())
