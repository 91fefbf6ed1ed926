"""The paper's claims and our figures."""

import pandas as pd

from case_studies.claims import OURS, Claim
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
            paper=OURS,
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
                "correlation of ‖K_AB‖ and drift, each relative to its boundary's mean",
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
                paper="" if rival in ("none", "EWC") else OURS,
            )
            for rival in ("none", "EWC", "LwF", "replay", "DER++")
        ),
    ]


def _correlation(results: Results, regime: str) -> pd.Series:
    if regime not in set(results.jobs.experiment):
        return pd.Series(dtype=float)
    seeds = _relative(results).query("experiment == @regime").groupby("seed")
    return pd.Series({seed: x.coupling.corr(x.drift) for seed, x in seeds})


def _relative(results: Results) -> pd.DataFrame:
    """Coupling and drift over their means at a boundary. Across boundaries both depend on the
    number of outputs, which would swamp any relation between them."""
    rows, columns = results.tables["forecasts"].copy(), ["coupling", "drift"]
    rows[columns] /= rows.groupby(["experiment", "seed", "checkpoint"])[columns].transform("mean")
    return rows


def sections(results: Results) -> list[Section]:
    """The forecast, the modes, and the methods."""
    return [_forecast(results), _modes(results), _methods(results)]


def _by_regime(table: pd.DataFrame) -> pd.DataFrame:
    return table.set_index("experiment").loc[list(REGIMES)].reset_index()


def _forecast(results: Results) -> Section:
    columns = [f"{x}{kind}cosine" for kind in ("", "centred_") for x in ("", "baseline_")]
    rows = {
        regime: {x: results.by_seed(regime, "forecasts", x) for x in (*columns, "norm_ratio")}
        for regime in REGIMES
    }
    forecasts = _by_regime(_relative(results))
    guesses = forecasts.assign(
        centred_cosine=forecasts.baseline_centred_cosine, experiment="baseline"
    )
    cosines = curves(
        pd.concat([forecasts, guesses]),
        ("checkpoint", "checkpoint before the boundary"),
        ("centred_cosine", "centred cosine"),
        xaxis_dtick=1,
    )
    coupling = themed(x="coupling, over the boundary's mean", y="drift, over the boundary's mean")
    for regime, x in forecasts.groupby("experiment", sort=False):
        coupling.add_scatter(x=list(x.coupling), y=list(x.drift), name=regime, mode="markers")
    means = ", ".join(f"{x['centred_cosine'].mean():.3f} for {name}" for name, x in rows.items())
    return Section(
        "Forecast against observed drift",
        f"With each output's mean taken off, the cosine is {means}.",
        [
            Figure(cosines, "The baseline moves every output to the new task's mean target.", True),
            Figure(coupling, "A rising cloud would say that ‖K_AB‖ predicts the drift.", True),
            Table(interval_table(rows, "regime"), "Means with 95% intervals."),
        ],
    )


def _modes(results: Results) -> Section:
    modes = _by_regime(results.tables["modes"])
    modes["held"] = 100 * modes.groupby(["experiment", "seed", "checkpoint"]).energy.cumsum()
    held = curves(modes, ("mode", "leading eigenspaces"), ("held", "drift energy held (%)"))
    angles = {x: results.by_seed(x, "subspaces", "mean_angle") for x in REGIMES[1:]}
    turned = dots(angles, "mean principal angle (degrees)")
    return Section(
        "Modes",
        "A frozen backbone's eigenspaces each have a dimension for each of the task's outputs.",
        [
            Figure(held, "The first task's drift. Bands span the seeds.", half=True),
            Figure(turned, "How far the 20 leading modes turn at a boundary.", half=True),
        ],
    )


def _methods(results: Results) -> Section:
    rows = {
        x.name: {f"{c} (%)": results.by_seed(x.name, "accuracy", c) for c in ("learned", "final")}
        for x in results.experiments
        if isinstance(x, Contest)
    }
    final = dots({name: x["final (%)"] for name, x in rows.items()}, "final accuracy (%)")
    return Section(
        "Methods",
        "The tasks share one head. Every method that keeps images keeps the same number.",
        [
            Figure(final, "DER holds all the kept logits; the spectral method, a few modes."),
            Table(interval_table(rows, "method"), "Means with 95% intervals."),
        ],
    )
