"""The report's section on which examples were forgotten."""

import pandas as pd
import plotly.graph_objects as go

from cl_interp.analyses.images.tables import FORECAST, HINDSIGHT, OUTCOME, PREDICTORS
from cl_interp.report.page import Figure, Section, Table
from cl_interp.report.theme import BLUE, GREY, INK, ORANGE, themed
from cl_interp.store.findings import Findings

_TITLE = "Which examples were forgotten"


def draw(findings: Findings) -> Section:
    """How well each predictor ranks the forgotten examples, and what each was allowed to know."""
    if not findings.tables:
        return Section(_TITLE, "No two checkpoints are compared, so no example can be forgotten.")
    images, scores = findings.tables["images"], findings.tables["predictors"]
    scores = scores.assign(predictor=[PREDICTORS[name][0] for name in scores.predictor])
    learned = images[images.right_before]
    finding = (
        f"Of {len(learned):,} test examples that were right when their task was learned, "
        f"{learned.forgotten.sum():,} were later wrong."
    )
    if images.groupby("task").after.nunique().max() > 1:
        finding += " An example counts once for each comparison."
    by_task = scores[scores.within == "task"].dropna()
    if by_task.empty:
        finding += " No task has both forgotten and kept examples, so predictors cannot be scored."
        return Section(_TITLE, finding)
    if len(forecasts := by_task[by_task.knows == FORECAST]):
        best = forecasts.loc[forecasts.auc.idxmax()]
        if best.auc - 2 * best.error > 0.5:
            which = "best" if len(forecasts) > 1 else "one"
            finding += (
                f" The {which} forecast, {best.predictor}, ranks a forgotten example above a kept "
                f"one {best.auc:.0%} of the time; chance is 50%."
            )
        else:
            finding += " No forecast tells clearly better than chance which ones."
    if "probe_right" in learned:
        finding += (
            f" A refitted probe gets {learned[learned.forgotten].probe_right.mean():.0%} of the "
            "forgotten ones right."
        )
    by_class = scores[scores.within == "class"].set_index("predictor").auc
    table = by_task.assign(by_class=by_task.predictor.map(by_class))
    names = {"auc": "AUC within a task", "by_class": "AUC within a class"}
    numbers = Table(
        table[["predictor", "knows", *names, "images"]].rename(
            columns=names | {"images": "examples"}
        ),
        "Within a class, a predictor gets no credit for knowing which class was hit.",
        dict.fromkeys(names.values(), ".2f"),
    )
    note = "Each example's values are in tables/images_images.parquet."
    return Section(_TITLE, finding, [_bars(by_task), Section("The numbers", note, [numbers], True)])


def _bars(scores: pd.DataFrame) -> Figure:
    bars = [
        go.Bar(
            y=rows.predictor.tolist(),
            x=(rows.auc - 0.5).tolist(),
            base=0.5,
            error_x={"array": (2 * rows.error).tolist(), "color": INK, "thickness": 1},
            customdata=rows.auc.tolist(),
            hovertemplate="%{customdata:.2f}",
            orientation="h",
            name=knows,
            marker_color=colour,
        )
        for knows, colour in {FORECAST: BLUE, HINDSIGHT: ORANGE, OUTCOME: GREY}.items()
        if len(rows := scores[scores.knows == knows])
    ]
    figure = themed(*bars, x="AUC", barmode="overlay", showlegend=True)
    figure.update_layout(height=130 + 34 * len(scores), yaxis_autorange="reversed")
    figure.update_xaxes(range=[min(0.4, (scores.auc - 2 * scores.error).min() - 0.02), 1])
    caption = (
        "The area under the ROC curve for a task's forgotten images: 0.5 is chance, and whiskers "
        "are two standard errors. Only the blue ones are forecasts, known before the next task is "
        "trained; the grey ones are computed from the very margin that decides the outcome."
    )
    return Figure(figure, caption)
