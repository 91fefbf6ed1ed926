"""The paper's claims and our figures."""

from functools import partial

import numpy as np
import pandas as pd

from case_studies.claims import Claim
from case_studies.figures import curves, dots, interval_table
from case_studies.low_rank.experiments import REGIMES, Contest
from case_studies.sweep import Results
from cl_interp.report.page import Figure, Section, Table
from cl_interp.report.theme import themed

FROZEN, _, FULL = REGIMES
LEADING = 6


def claims(results: Results) -> list[Claim]:
    """Forecasts are means over every boundary and old task; modes are the first task's."""
    at = results.by_seed

    def final(method: str) -> pd.Series:
        return at(method, "accuracy", "final")

    def forgetting(method: str) -> pd.Series:
        return at(method, "accuracy", "learned - final")

    centred = "cosine of forecast and observed drift, each output's mean taken off"
    ranks = at(FROZEN, "subspaces", "vulnerable_rank") / (2 * at(FROZEN, "subspaces", "gram_rank"))
    return [
        Claim(
            "The forecast is exact for a frozen backbone",
            centred,
            at(FROZEN, "forecasts", "centred_cosine"),
            above=0.99,
            paper="cosine near 1",
        ),
        *(
            Claim(
                f"The forecast is close for {regime}",
                centred,
                at(regime, "forecasts", "centred_cosine"),
                above=0.9,
                paper="a local approximation",
            )
            for regime in REGIMES[1:]
        ),
        Claim(
            "The forecast beats a guess that needs no kernel",
            f"{FULL}: cosine, forecast − outputs move to the new task's mean target",
            at(FULL, "forecasts", "cosine - baseline_cosine"),
            above=0,
            paper="our question",
        ),
        *(
            Claim(
                f"A few modes carry the drift: {regime}",
                f"its energy in {LEADING} eigenspaces (%)",
                LEADING * at(regime, "modes", "100 * energy", f"mode <= {LEADING}"),
                above=50,
            )
            for regime in (FROZEN, FULL)
        ),
        Claim(
            "The vulnerable rank follows the Kronecker rule",
            "rank with 90% of the drift, over outputs × the Gram matrix's effective rank",
            ranks,
            above=0.5,
            below=2,
            paper="k* ≈ C·k_G",
        ),
        Claim(
            "The vulnerable subspace is stable across tasks",
            f"{FULL}: mean principal angle of 20 modes (degrees)",
            at(FULL, "subspaces", "mean_angle"),
            below=30,
        ),
        *(
            Claim(
                f"Coupling predicts the size of the drift: {regime}",
                "rank correlation of ‖K_AB‖ and drift, over pairs of tasks",
                _correlation(results, regime),
                above=0,
            )
            for regime in (FROZEN, FULL)
        ),
        Claim(
            "Separate heads forget less than a shared one",
            "forgetting, one head − many (points)",
            forgetting("none") - forgetting("none, many heads"),
            above=0,
        ),
        Claim(
            "EWC fails on a shared head",
            "final accuracy, EWC − none (points)",
            final("EWC") - final("none"),
            below=5,
        ),
        *(
            Claim(
                f"The spectral regulariser beats {'no method' if rival == 'none' else rival}",
                "the difference in final accuracy (points)",
                final("spectral") - final(rival),
                above=0,
                paper="" if rival in ("none", "EWC") else "our question",
            )
            for rival in ("none", "EWC", "LwF", "replay", "DER++")
        ),
    ]


def _correlation(results: Results, regime: str) -> pd.Series:
    if regime not in set(results.jobs.experiment):
        return pd.Series(dtype=float)
    seeds = results.tables["forecasts"].query("experiment == @regime").groupby("seed")
    return pd.Series({seed: x.coupling.corr(x.drift, method="spearman") for seed, x in seeds})


def sections(results: Results) -> list[Section]:
    """The forecast, the modes, and the methods."""
    at = partial(results.by_seed, table="forecasts")
    columns = (
        "cosine",
        "baseline_cosine",
        "centred_cosine",
        "baseline_centred_cosine",
        "norm_ratio",
    )
    agreement = {x: {column: at(x, column=column) for column in columns} for x in REGIMES}
    forecasts = results.tables["forecasts"].set_index("experiment").loc[list(REGIMES)]
    accuracy = themed(x="forecast accuracy (%)", y="observed accuracy (%)")
    coupling = themed(x="coupling, over the regime's mean", y="drift (root mean square)")
    for regime, rows in forecasts.groupby("experiment", sort=False):
        points = {"name": regime, "mode": "markers", "opacity": 0.7}
        accuracy.add_scatter(
            x=list(100 * rows.accuracy_forecast), y=list(100 * rows.accuracy_next), **points
        )
        coupling.add_scatter(
            x=list(rows.coupling / rows.coupling.mean()), y=list(rows.drift), **points
        )
    modes = results.tables["modes"].set_index("experiment").loc[list(REGIMES)].reset_index()
    modes["held"] = 100 * modes.groupby(["experiment", "seed", "checkpoint"]).energy.cumsum()
    angles = {x: results.by_seed(x, "subspaces", "mean_angle") for x in REGIMES[1:]}
    methods = [x.name for x in results.experiments if isinstance(x, Contest)]
    scores = {
        name: {f"{x} (%)": results.by_seed(name, "accuracy", x) for x in ("learned", "final")}
        for name in methods
    }
    cosines = ", ".join(
        f"{np.mean(x['centred_cosine']):.3f} for {name}" for name, x in agreement.items()
    )
    return [
        Section(
            "Forecast against observed drift",
            f"With each output's mean taken off, the cosine is {cosines}.",
            [
                Table(
                    interval_table(agreement, "regime"),
                    "Means with 95% intervals. The baseline moves every output to the new task's mean target.",
                ),
                Figure(
                    accuracy,
                    "Old tasks after each boundary. A perfect forecast is on the diagonal.",
                    True,
                ),
                Figure(coupling, "A rising cloud says that ‖K_AB‖ predicts the drift.", True),
            ],
        ),
        Section(
            "Modes",
            "A frozen backbone's eigenspaces each have one dimension for each of the task's outputs.",
            [
                Figure(
                    curves(
                        modes, ("mode", "leading eigenspaces"), ("held", "drift energy held (%)")
                    ),
                    "The first task's drift. Bands span the seeds.",
                    half=True,
                ),
                Figure(
                    dots(angles, "mean principal angle (degrees)"),
                    "How far the 20 leading modes turn at a boundary.",
                    half=True,
                ),
            ],
        ),
        Section(
            "Methods",
            "One shared head, but for the last row. Every method that keeps images keeps the same number.",
            [
                Figure(
                    dots(
                        {name: x["final (%)"] for name, x in scores.items()}, "final accuracy (%)"
                    ),
                    "DER holds all the kept images' logits; the spectral regulariser, only their leading modes.",
                ),
                Table(interval_table(scores, "method"), "Means with 95% intervals."),
            ],
        ),
    ]
