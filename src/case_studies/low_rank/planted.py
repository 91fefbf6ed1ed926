"""Linear heads on Gaussian features, whose change from one task to the next is set by hand."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from sklearn.linear_model import Ridge
from torch import Tensor
from torch.nn.functional import one_hot, pad

from case_studies.data import Images
from case_studies.low_rank.forecasts import forecast_tables
from case_studies.planted import given_study, linear_head
from case_studies.sweep import Experiment, Tables

WIDTH, IMAGES, RIDGE = 40, 60, 10.0
CHANGES = ("ridge solution", "random change", "mean target", "one mode", "new features")


@dataclass(frozen=True, kw_only=True)
class PlantedHead(Experiment):
    """Two tasks of two classes. `change` is what becomes of the head, or of the features."""

    change: str

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The tables of `Forecast.run`, and that of `Coupling.run` for new tasks that are ever more
        like the old one."""
        followers = [
            self._tables(x, scratch / str(x))["forecasts"] for x in (0.0, 0.2, 0.4, 0.6, 0.8)
        ]
        return self._tables(0.5, scratch / "main") | {
            "followers": pd.concat(followers)[["coupling", "drift"]]
        }

    def _tables(self, likeness: float, scratch: Path) -> Tables:
        means, labels = 0.5 * torch.randn(4, WIDTH), torch.arange(4).repeat_interleave(IMAGES)
        train, test = (means[labels] + torch.randn(len(labels), WIDTH) for _ in range(2))
        for rows in (train, test):  # The tasks lie on different axes, but for `likeness`.
            rows[labels >= 2, : WIDTH // 2] *= likeness
            rows[labels < 2, WIDTH // 2 :] *= 0.1
        x, y = pad(train, (0, 1), value=1), one_hot(labels).float()
        first = _ridge_step(x[labels < 2], y[labels < 2])
        second = first + self._step(
            x[labels >= 2], y[labels >= 2], first, pad(test[labels < 2], (0, 1), value=1)
        )
        splits = [
            (
                torch.stack([h, torch.randn_like(h) if self.change == "new features" else h], 1),
                labels,
            )
            for h in (train, test)
        ]
        heads = [linear_head(w[:, :-1], w[:, -1]) for w in (first, second)]
        study = given_study(
            splits[0], splits[1], [[0, 1], [2, 3]], heads, scenario="class", pairs=()
        )
        return forecast_tables(study, "head", RIDGE, scratch)

    def _step(self, x: Tensor, y: Tensor, head: Tensor, old: Tensor) -> Tensor:
        if self.change == "ridge solution":
            return _ridge_step(x, y - x @ head.T)
        if self.change == "mean target":
            return pad(y.mean(0)[:, None], (WIDTH, 0)) - 0.99 * head
        if self.change == "one mode":
            return torch.randn(4, 1) * torch.linalg.svd(old, full_matrices=False).Vh[0]
        return 0.1 * torch.randn_like(head)


def _ridge_step(x: Tensor, residuals: Tensor) -> Tensor:
    """By scikit-learn, and so not by the forecast's own code."""
    return torch.from_numpy(
        Ridge(RIDGE, fit_intercept=False).fit(x.numpy(), residuals.numpy()).coef_
    )
