"""The paper's claims and our figures."""

from functools import partial

import pandas as pd

from case_studies.claims import CONTROL, OURS, Claim, Measure, controls
from case_studies.figures import curves, dots, interval_table
from case_studies.low_rank.experiments import Contest
from case_studies.low_rank.forecasts import FROZEN, REGIMES, TUNED
from case_studies.sweep import Results
from cl_interp.report.page import Figure, Section, Table
from cl_interp.report.theme import themed

LEADING = 6


def claims(results: Results) -> list[Claim]:
    """Forecasts are means over every boundary and old task; modes are the first task's."""
    return [*_kernel_claims(results), *_method_claims(results)]


def _kernel_claims(results: Results) -> list[Claim]:
    def measure(
        what: str, table: str, expression: str, planted: str, null: str, where: str | None = None
    ) -> Measure:
        return Measure(
            what,
            lambda x: results.by_seed(x, table, expression, where),
            controls(planted),
            controls(null),
        )

    def correlation(experiment: str) -> pd.Series:
        rows = results.tables.get("followers", pd.DataFrame(columns=["experiment", "seed"]))
        seeds = rows[rows.experiment == experiment].groupby("seed")
        return pd.Series({seed: x.coupling.corr(x.drift) for seed, x in seeds}, dtype=float)

    solved, random = "ridge solution", "random change"
    close = measure(
        "cosine of forecast and observed drift, each output's mean taken off",
        "forecasts",
        "centred_cosine",
        solved,
        random,
    )
    beats = measure(
        "cosine, forecast − outputs move to the new task's mean target ({})",
        "forecasts",
        "cosine - baseline_cosine",
        solved,
        "mean target",
    )
    few = measure(
        f"its energy in {LEADING} eigenspaces (%)",
        "modes",
        f"{100 * LEADING} * energy",
        "one mode",
        "new features",
        f"mode <= {LEADING}",
    )
    rule = measure(
        "at the first boundary, the rank with 90% of the drift, over outputs × the Gram matrix's "
        "effective rank",
        "subspaces",
        "vulnerable_rank / 2 / gram_rank",
        random,
        "one mode",
        "checkpoint == 0",
    )
    stable = measure(
        "mean principal angle of the modes, in degrees ({})",
        "subspaces",
        "mean_angle",
        solved,
        "new features",
    )
    coupled = Measure(
        "correlation of ‖K_AB‖ and drift over new tasks, for one old task",
        correlation,
        controls(solved),
        controls(random),
    )
    return [
        close.claim(
            "The forecast is exact for a frozen backbone", FROZEN, above=0.99, paper="cosine near 1"
        ),
        *(
            close.claim(
                f"The forecast is close for {x}", x, above=0.9, paper="a local approximation"
            )
            for x in REGIMES[1:]
        ),
        beats.claim("The forecast beats a guess that needs no kernel", TUNED, above=0, paper=OURS),
        *(few.claim(f"A few modes carry the drift: {x}", x, above=50) for x in (FROZEN, TUNED)),
        rule.claim(
            "The vulnerable rank follows the Kronecker rule",
            FROZEN,
            above=0.5,
            below=2,
            paper="k* ≈ C·k_G",
        ),
        stable.claim("The vulnerable subspace is stable across tasks", TUNED, below=30),
        coupled.claim("Coupling predicts the size of the drift", "coupling", above=0),
    ]


def _method_claims(results: Results) -> list[Claim]:
    def difference(column: str, first: str, second: str) -> pd.Series:
        return results.by_seed(first, "accuracy", column) - results.by_seed(
            second, "accuracy", column
        )

    gain, nothing = ([CONTROL + x, "none"] for x in ("all images kept", "none again"))
    final, what = partial(difference, "final"), "final accuracy, {} − {} (points)"
    better, no_better = Measure(what, final, gain, nothing), Measure(what, final, nothing, gain)
    retains = Measure(
        "accuracy kept, {} − {} (points)", partial(difference, "final - learned"), gain, nothing
    )
    return [
        retains.claim(
            "Separate heads forget less than a shared one", "none, many heads", "none", above=0
        ),
        no_better.claim("EWC fails on a shared head", "EWC", "none", below=5),
        *(
            better.claim(
                f"The spectral regulariser beats {'no method' if rival == 'none' else rival}",
                "spectral",
                rival,
                above=0,
                paper="" if rival in ("none", "EWC") else OURS,
            )
            for rival in ("none", "EWC", "LwF", "replay", "DER++")
        ),
    ]


def _relative(followers: pd.DataFrame) -> pd.DataFrame:
    """Coupling and drift over their means for the seed's old task."""
    columns = ["coupling", "drift"]
    return followers[columns] / followers.groupby("seed")[columns].transform("mean")


def sections(results: Results) -> list[Section]:
    """The forecast, the modes, and the methods."""
    return [_forecast(results), _modes(results), _methods(results)]


def _by_regime(table: pd.DataFrame) -> pd.DataFrame:
    return table.set_index("experiment").loc[list(REGIMES)].reset_index()


def _forecast(results: Results) -> Section:
    columns = [f"{x}{kind}cosine" for kind in ("", "centred_") for x in ("", "baseline_")]
    rows = {
        regime: {
            x: results.by_seed(regime, "forecasts", x)
            for x in (*columns, "norm_ratio", "features_moved")
        }
        for regime in REGIMES
    }
    centred = {name: row["centred_cosine"] for name, row in rows.items()}
    centred["the baseline"] = rows[TUNED]["baseline_centred_cosine"]
    cosines = dots(centred, "centred cosine")
    followers = _relative(results.tables["followers"].query("experiment == 'coupling'"))
    coupling = themed(x="coupling, over its mean", y="drift, over its mean")
    coupling.add_scatter(x=list(followers.coupling), y=list(followers.drift), mode="markers")
    means = ", ".join(f"{x['centred_cosine'].mean():.3f} for {name}" for name, x in rows.items())
    return Section(
        "Forecast against observed drift",
        f"With each output's mean taken off, the cosine is {means}.",
        [
            Figure(cosines, "The baseline moves every output to the new task's mean target.", True),
            Figure(
                coupling,
                "Each dot is one new task. A rising cloud says that ‖K_AB‖ predicts the drift.",
                True,
            ),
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
        if isinstance(x, Contest) and not x.name.startswith(CONTROL)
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
