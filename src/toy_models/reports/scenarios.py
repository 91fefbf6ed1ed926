"""The report of `scenarios`, which also teaches the vocabulary."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
import torch
from torch import Tensor

from cl_interp.report import theme
from cl_interp.report.page import Figure, Section, Table
from toy_models import scenarios
from toy_models.reports.animation import Arrows, Panel, animation
from toy_models.reports.report import ToyReport
from toy_models.scenarios import CASES, Episode, Map

MODEL = (
    "An input is a list of features, most of them zero. The network stores each feature as a "
    "direction, and its activation is the sum of the directions of the features that fire. There "
    "are more features than dimensions, so directions must overlap. Each task has a probe: a "
    "vector whose dot product with the activation is the network's answer. The network learns an "
    "old task and then a new one by gradient descent, which moves the directions.",
    "Forgetting is measured in relative error: the old task's squared error, over that of always "
    "answering 0. At 0 the task is solved, and at 1 the network is no better than silence. The "
    "model is from Masip et al., “Putting a Face to Forgetting” (arXiv 2601.22012); the formulas "
    "are our derivation.",
)


def report(seed: int, out: Path) -> ToyReport:
    """Train every scenario and explain it."""
    fixed, same = (scenarios.forgetting_map(seed, same_targets) for same_targets in (False, True))
    stories, mechanisms = scenarios.case_episodes(seed), scenarios.mechanism_episodes()
    cases, changes = _cases(fixed), _changes(mechanisms)
    gap = max(float((m.measured - m.predicted).abs().max()) for m in (fixed, same))
    rise = dict(zip(cases.case, cases.measured, strict=True))
    headline = (
        "A one-layer network forgets only where two tasks share features and read them in related "
        f"directions. The old task's relative error rose by {rise['orthogonal probes']:z.2f} with "
        f"orthogonal probes, by {rise['disjoint features']:z.2f} with disjoint features, and by "
        f"{rise['parallel probes']:.2f} and {rise['opposite probes']:.2f} with parallel and "
        "opposite probes on shared features."
    )
    sections = [
        Section("The result", headline, MODEL),
        _best_and_worst(cases, stories),
        _between(fixed, same, gap),
        _mechanisms(changes, mechanisms),
    ]
    summary = {
        "cases": cases.to_dict("records"),
        "largest_gap": gap,
        "maps": {"fixed_demand": asdict(fixed), "same_targets": asdict(same)},
        "mechanisms": changes.to_dict("records"),
    }
    return ToyReport("When does a network forget?", sections, summary)


def _cases(sweep: Map) -> pd.DataFrame:
    def row(name: str, angle: float, overlap: float) -> tuple:
        at = (sweep.overlaps - overlap).abs().argmin(), (sweep.angles - angle).abs().argmin()
        return (
            name,
            angle,
            overlap,
            float(sweep.predicted[at].mean()),
            float(sweep.measured[at].mean()),
        )

    columns = ["case", "probe_angle", "features_shared", "predicted", "measured"]
    return pd.DataFrame([row(name, *case) for name, case in CASES.items()], columns=columns)


def _changes(episodes: Mapping[str, Episode]) -> pd.DataFrame:
    start = next(iter(episodes.values()))
    moments = {"before any": (start, 0)} | {name: (e, -1) for name, e in episodes.items()}
    return pd.DataFrame(
        {"new_task": name, **episode.watched(moment), "old_error": float(episode.old_error[moment])}
        for name, (episode, moment) in moments.items()
    )


def _best_and_worst(cases: pd.DataFrame, episodes: Mapping[str, Episode]) -> Section:
    fixed, learned = (episodes[f"probes at 45°, {x}"].old_error[-1] for x in ("fixed", "learned"))
    moments = len(episodes["parallel probes"].path)
    switch = moments // 2
    panels = []
    for name, episode in episodes.items():
        old = episode.old.density > 0
        groups = {
            "the old task's features": (theme.BLUE, old),
            "features of the new task alone": (theme.ORANGE, (episode.new.density > 0) & ~old),
        }
        panels.append(_panel(name, episode, groups, switch))
    labels = [f"Learning the {'new' if m > switch else 'old'} task" for m in range(moments)]
    return Section(
        "Best and worst cases",
        "A step on the new task moves only the features that fire in it, and only along its probe. "
        "The old task is safe if it does not use those features, or cannot see that direction.",
        [
            Figure(
                animation(panels, labels, columns=3),
                "Press Play. Rings mark where the features stood when the old task was solved: "
                "any movement along the old probe after that is forgetting.",
            ),
            Table(
                cases,
                f"The rise in the old task's relative error, with {scenarios.PER_TASK} features a "
                f"task in {scenarios.WIDTH} dimensions; means over {scenarios.SEEDS} seeds.",
                {"features_shared": ".0%", "predicted": "z.4f", "measured": "z.4f"},
            ),
            "The formulas assume fixed probes. A probe that is learned can do some of the moving "
            f"in the features' place: in the last two panels, the error ends at {fixed:.2f} with "
            f"fixed probes and at {learned:.2f} with learned ones.",
        ],
    )


def _between(fixed: Map, same: Map, gap: float) -> Section:
    def pair(sweep: Map, what: str) -> list[Figure]:
        top = float(sweep.predicted.mean(-1).max())
        return [
            Figure(_heatmap(sweep, sweep.predicted, top), f"Predicted, {what}.", half=True),
            Figure(
                _heatmap(sweep, sweep.measured, top), "Measured, by gradient descent.", half=True
            ),
        ]

    parallel, opposite = same.measured[-1, [0, -1]].mean(-1)
    return Section(
        "The map between them",
        f"A formula predicts the forgetting of all {2 * fixed.measured.numel():,} networks trained "
        f"here; its largest error is {gap:.0e}.",
        [
            "The old task's loss rises by ½ α² δᵀΣδ. Here α is the cosine between the two probes, "
            "which have length 1; δ lists how far the new task needs each feature's reading to "
            "change; and Σ says how often the old task's features fire, alone and together.",
            *pair(fixed, "when the new task asks for the same change δ everywhere"),
            "Parallel probes are a worst case only for a given δ, and δ itself depends on the "
            "probes. If the new task wants the same answers as the old one, parallel probes have "
            f"nothing to change, and the error rises by {parallel:z.2f}; opposite ones must "
            f"reverse every feature, and it rises by {opposite:.2f}.",
            *pair(same, "when the new task has the old task's targets"),
        ],
    )


def _mechanisms(changes: pd.DataFrame, episodes: Mapping[str, Episode]) -> Section:
    row, watched = changes.set_index("new_task").loc, torch.arange(4) == 0
    newcomer = torch.arange(4) == 3
    groups = {
        "other features": (theme.BLUE, ~watched & ~newcomer),
        "a feature that the old task ignores": (theme.PURPLE, newcomer),
        "the watched feature": (theme.VERMILION, watched),
    }
    panels = [_panel(name, episode, groups, 0) for name, episode in episodes.items()]
    moments = ["Learning the new task"] * len(panels[0].notes)
    return Section(
        "Three ways to lose a feature",
        "A feature can fade, be overlapped, or turn away from its readout, and each alone causes "
        "forgetting. But lost capacity is not proof of it: in the last case capacity falls from "
        f"{row['before any', 'capacity']:.2f} to {row['harmless overlap', 'capacity']:.2f}, and "
        f"the error stays at {row['harmless overlap', 'old_error']:.2f}.",
        [
            "Strength is the length of a feature's direction; fading lowers it. Capacity is the "
            "share of a dimension that a feature has to itself; it falls when another feature "
            "moves in, and is blind to features that shrink together. The readout angle lies "
            "between a feature and the probe that reads it; misalignment widens it. These are the "
            "measures that cl-interp reports for real networks, from the same code.",
            Figure(
                animation(panels, moments, columns=4),
                "One solved network meets four new tasks. In the last, the newcomer moves at right "
                "angles to the old probe, which cannot see it.",
            ),
            Table(
                changes,
                "The watched feature after each new task, with its readout angle in degrees.",
                dict.fromkeys(["strength", "capacity", "old_error"], ".2f")
                | {"readout_angle": ".0f"},
            ),
        ],
    )


def _panel(
    title: str, episode: Episode, groups: Mapping[str, tuple[str, Tensor]], marked: int
) -> Panel:
    phi = torch.stack([reader.directions for reader in episode.path])
    probes = torch.stack([reader.probes for reader in episode.path])
    arrows = [
        Arrows("old probe", theme.INK, probes[:, 0], broad=True),
        Arrows("new probe", theme.GREEN, probes[:, 1]),
        *(
            Arrows(name, colour, phi[:, chosen], marked=marked)
            for name, (colour, chosen) in groups.items()
            if chosen.any()
        ),
    ]
    return Panel(title, arrows, [f"old task's error: {error:.2f}" for error in episode.old_error])


def _heatmap(sweep: Map, rise: Tensor, top: float) -> go.Figure:
    cells = go.Heatmap(
        x=sweep.angles.tolist(),
        y=sweep.overlaps.tolist(),
        z=rise.mean(-1).round(decimals=6).tolist(),
        zmin=0,
        zmax=top,
        colorscale=["white", theme.VERMILION],
        colorbar={"title": {"text": "Rise in relative error", "side": "right"}, "thickness": 12},
    )
    figure = theme.themed(cells, x="Angle between the probes (degrees)", y="Features shared")
    return figure.update_layout(height=280, xaxis_dtick=45, yaxis_tickformat=".0%")
