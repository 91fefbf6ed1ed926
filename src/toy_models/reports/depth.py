"""The report of `depth`."""

from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
from scipy.stats import t as student

from cl_interp.report import theme
from cl_interp.report.page import Figure, Section, Table
from toy_models import depth
from toy_models.reports.report import ToyReport

DESIGN = ["activation", "wiring", "depth"]
MEASURES = {
    "forgetting": "Rise in relative error",
    "capacity": "Change in capacity (dimensions)",
    "readout_angle": "Change in readout angle (degrees)",
}


def report(seed: int, out: Path) -> ToyReport:
    """Train every design and explain what depth does."""
    every_run = depth.sweep(seed)
    runs = every_run[every_run[["old_error", "new_error"]].max(axis=1) <= 1.01 * depth.MATCHED]
    left_out = len(every_run) - len(runs)
    means, deepest = intervals(runs), int(runs.depth.max())

    def told(measure: str, form: str, *design: str | int) -> str:
        row = means.loc[design]
        return f"{row[measure]:{form}} ± {row[f'{measure}_margin']:{form.lstrip('+')}}"

    def at_deepest(measure: str, form: str, wiring: str = "plain", kind: str = "linear") -> str:
        return told(measure, form, kind, wiring, deepest)

    sections = [
        Section(
            "The result",
            "Two tasks have no feature in common. After the second, the first one's relative error "
            f"has risen by {means.forgetting['linear', 'plain', 1]:z.2f} in a linear network of "
            f"one layer, and by {at_deepest('forgetting', '.2f')} in one of {deepest} layers.",
            _method(runs, left_out),
        ),
        Section(
            "Forgetting and residual connections",
            f"At depth {deepest}, a linear network with residual connections forgets "
            f"{at_deepest('forgetting', '.2f', 'residual')}, and with its branches scaled down "
            f"{at_deepest('forgetting', '.2f', 'scaled residual')}. With ReLUs the figures are "
            f"{at_deepest('forgetting', '.2f', 'plain', 'ReLU')} (plain), "
            f"{at_deepest('forgetting', '.2f', 'residual', 'ReLU')} (residual) and "
            f"{at_deepest('forgetting', '.2f', 'scaled residual', 'ReLU')} (scaled).",
            [
                *_figures(means, "forgetting"),
                "A plain layer replaces its input, and starts as a rotation. A residual layer adds "
                "to its input, and starts at zero. In a linear network these are one model in two "
                "sets of coordinates, so the connection alone cannot help. A scaled residual layer "
                "adds 1/√depth of its output, which leaves more of the learning to the first "
                "layer, where each feature has weights of its own.",
            ],
        ),
        Section(
            "Readout angle",
            f"In the plain linear network of depth {deepest}, the angle between an old feature and "
            f"its readout changed by {at_deepest('readout_angle', '+.1f')} degrees; at depth 1, by "
            f"{means.readout_angle['linear', 'plain', 1]:z.1f}.",
            [
                "The readout angle lies between a feature's direction at the last layer and the "
                "probe, signed by the feature's target. Above zero, features turned away from it.",
                *_figures(means, "readout_angle"),
            ],
        ),
        Section(
            "Capacity",
            "An old feature's capacity changed by "
            f"{told('capacity', '+.3f', 'linear', 'plain', 1)} "
            f"at depth 1, and by {at_deepest('capacity', '+.3f')} in the plain linear network of "
            f"depth {deepest}. Over all {len(runs):,} networks, forgetting correlates "
            f"{runs.forgetting.corr(-runs.capacity):+.2f} with lost capacity and "
            f"{runs.forgetting.corr(runs.readout_angle):+.2f} with a wider readout angle.",
            [
                "Capacity is the share of a dimension that a feature has to itself. At depth 1 the "
                "new features move in beside the old and take capacity from them. That does no "
                "harm, because the two sets never fire together.",
                *_figures(means, "capacity"),
            ],
        ),
        Section(
            "All designs",
            "Means over seeds, with the half-widths of their 95% intervals.",
            [Table(means.reset_index(), formats=dict.fromkeys(means.columns, "z.3f"))],
            folded=True,
        ),
    ]
    summary = {
        "matched_error": depth.MATCHED,
        "left_out": left_out,
        "new_error": {"least": runs.new_error.min(), "most": runs.new_error.max()},
        "designs": means.reset_index().to_dict("records"),
    }
    return ToyReport("Does depth make forgetting worse?", sections, summary)


def intervals(runs: pd.DataFrame) -> pd.DataFrame:
    """Each design's means over seeds, and as `*_margin` the half-widths of 95% intervals."""
    groups = runs.groupby(DESIGN)[list(MEASURES)]
    margins = groups.sem() * student.ppf(0.975, groups.count() - 1)
    return groups.mean().join(margins.add_suffix("_margin"))


def _method(runs: pd.DataFrame, left_out: int) -> list[str]:
    return [
        f"An input is a list of {2 * depth.PER_TASK} features, most of them zero; half fire only "
        "in the old task and half only in the new. The first layer gives each feature a direction "
        f"in {depth.WIDTH} dimensions, and one fixed probe reads the last layer. With one layer, "
        "learning a feature changes its own direction and nothing else. Every further layer is "
        "shared: a change made there for a new feature moves the old ones too.",
        "Relative error is a task's squared error over that of always answering 0. Deep networks "
        "learn at another pace, so a fixed number of steps would be unfair: each network stops "
        f"when its error on the task in hand reaches {depth.MATCHED}. Of the "
        f"{len(runs) + left_out:,} networks, {left_out} never got there and are left out. "
        "Errors are exact for linear networks, and taken on the training examples for ReLU ones. "
        f"Figures are means over {runs.seed.nunique()} seeds, with 95% intervals.",
    ]


def _figures(means: pd.DataFrame, measure: str) -> list[Figure]:
    margin = f"{measure}_margin"
    low, high = (means[measure] - means[margin]).min(), (means[measure] + means[margin]).max()
    room = 0.05 * (high - low)

    def figure(activation: str) -> Figure:
        lines = [
            go.Scatter(
                x=(rows := means.loc[activation, wiring]).index,
                y=rows[measure],
                error_y={"array": rows[margin], "thickness": 1},
                name=wiring,
            )
            for wiring in depth.WIRINGS
        ]
        drawn = theme.themed(*lines, x="Depth (layers)", y=MEASURES[measure])
        drawn.update_yaxes(range=[low - room, high + room])
        caption = f"The old task in {activation} networks; bars are 95% intervals over seeds."
        return Figure(drawn, caption, half=True)

    return [figure("linear"), figure("ReLU")]
