"""The report's section on one old task at one site."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from cl_interp.accounts.pair import PairId
from cl_interp.features.blame import SHOWN
from cl_interp.features.stability import STABLE
from cl_interp.report import figures, sentences
from cl_interp.report.galleries import feature_gallery, forgotten_gallery
from cl_interp.report.page import Block, Figure, Section, Table
from cl_interp.report.units import amount, level
from cl_interp.result_files.description import Units
from cl_interp.result_files.saved import SavedResult
from cl_interp.result_files.tables import MainTables

TABLE_ROWS, LINES = 200, 6
FEW_FEATURES = 10


def pair_of(row: Mapping[str, Any]) -> PairId:
    """The pair that a row of one of the main tables is about."""
    return PairId(*(row[column] for column in PairId._fields))


def task_section(result: SavedResult, pair: PairId, folded: bool) -> Section:
    """The account, the features and images behind it, and their causal test."""
    own, units = result.main_tables.of_pair(pair), result.run.units
    thumbnails = result.thumbnails.get(pair.task)
    blocks: list[Block | str] = []
    finding = "A skip connection bypasses this site, so it has features but no account."
    if len(own.accounts):
        account = own.accounts.iloc[0].to_dict()
        finding = sentences.headline(account, result.summary["tasks"][pair.task], units)
        caption = (
            f"Each bar is the {units.name} that one cause takes or gives, with its 95% interval."
        )
        blocks += [
            " ".join(sentences.cautions(account, units)),
            Figure(figures.waterfall(account, units), caption),
        ]
    blocks.append(f"{reproducibility(own)} {_coverage(own, units)}".strip())
    if len(features := own.features):
        shown = _shown(own)
        if thumbnails is not None and len(shown):
            blocks.append(feature_gallery(result.run.manifest, thumbnails, shown, own.faces))
        blocks += _restoration(own, units) if len(own.restoration) else []
        blocks += [*_trajectories(features, shown.feature.tolist()[:LINES]), _table(features)]
    if thumbnails is not None and len(own.confusions):
        gallery = forgotten_gallery(thumbnails, own.confusions)
        count = f"{own.confusions.forgotten.sum()} went from right to wrong."
        blocks.append(Section("Forgotten images", count, [gallery], folded=len(gallery.strips) > 5))
    title = f"Task {pair.task}, checkpoint {pair.before} to {pair.after}, at {pair.site}"
    return Section(title, finding, [block for block in blocks if block != ""], folded)


def _shown(own: MainTables) -> pd.DataFrame:
    """The leading features at the later checkpoint, in order: those that have top images."""
    features = own.features.query("checkpoint == after").set_index("feature", drop=False)
    ranked = own.faces.feature.unique() if len(own.faces) else []
    shown = features.loc[[feature for feature in ranked if feature in features.index]]
    return shown[~(shown.blame <= 0)].reset_index(drop=True)


def reproducibility(own: MainTables) -> str:
    """How many of the site's features, and of those shown, recur in independent dictionaries."""
    quality = own.dictionaries.iloc[0]
    if not quality.features:
        return (
            "Independent fits agree on no feature at this site, so none is listed. The account "
            "does not depend on features."
        )
    if math.isnan(quality.stable):
        return f"The {quality.features} features are yours, so their stability is not measured."
    count = f"{quality.stable:.0f} of the site's {quality.features} features"
    said = f"{count} recur in dictionaries of disjoint halves of the images"
    if len(shown := _shown(own)):
        kind = "most blamed" if shown.blame.notna().all() else "largest"
        said += f", and {(shown.stability > STABLE).sum()} of the {len(shown)} {kind}"
    if quality.stable < FEW_FEATURES:
        few = "few" if quality.stable else "no"
        return f"This site has {few} reproducible features: {said}. The account does not need them."
    return f"{said}."


def _coverage(own: MainTables, units: Units) -> str:
    if not len(own.accounts) or not len(own.features):
        return ""
    account = own.accounts.iloc[0]
    within = account.task_accuracy_before - account.task_accuracy_after
    if account.lost_low <= 0 or math.isnan(account.covered):
        return ""
    if within < 0.01:
        return "Next to nothing is lost among the task's own classes, for the features to cover."
    return (
        f"Among the task's own classes {amount(within, units)} {units.unit} are lost. Giving the "
        "earlier checkpoint the later directions of all the features, and changing nothing else, "
        f"costs {amount(account.covered, units)}."
    )


def _restoration(own: MainTables, units: Units) -> list[Block | str]:
    account, table = own.accounts.iloc[0], own.restoration
    restore, damage = (table[table.edit == edit] for edit in ("restore", "damage"))
    some = restore[restore.features <= SHOWN]
    scores = some.pivot(index="features", columns="order", values="task_accuracy").iloc[-1]
    said = (
        f"Giving the {scores.name} most blamed features their old directions back, from the later "
        f"checkpoint alone, takes its {units.name} among the task's own classes from "
        f"{level(account.task_accuracy_after, units)} to {level(scores['blame'], units)}. Those "
        f"of most variance reach {level(scores['variance'], units)}, random ones "
        f"{level(scores['random'], units)}, and the same features given to the wrong images "
        f"{level(scores['shuffled'], units)}."
    )
    if scores["blame"] < scores.drop("blame").max() - 0.01:
        said += " So blame does worse than a control here."
    if len(gains := own.specificity.dropna()):
        said += (
            f" Restored alone, one of them changes {units.name} by "
            f"{amount(gains.accuracy_gain_firing.mean(), units)} {units.unit} on the images where "
            f"it fires, and by {amount(gains.accuracy_gain_elsewhere.mean(), units)} elsewhere."
        )
    lost = account.task_accuracy_before - account.task_accuracy_after
    return [
        said if scores.name and account.lost_low > 0 and lost >= 0.01 else "",
        Figure(
            figures.restoration_curves(
                restore, "features restored", account.task_accuracy_before, units
            ),
            f"If blame is causal, the blue line rises first towards the old {units.name} (dotted).",
            half=True,
        ),
        Figure(
            figures.restoration_curves(
                damage, "features damaged", account.task_accuracy_after, units
            ),
            "The converse: the same change, made to the old checkpoint, should bring it down to "
            "the dotted line.",
            half=True,
        ),
    ]


_PANELS = {
    "strength": ("strength (activation units)", "A feature fades as its direction gets shorter."),
    "recoverability": (
        "recoverability (R²)",
        "How well each checkpoint alone predicts the feature. Fading lowers it; turning does not.",
    ),
    "readout_angle": (
        "readout angle (degrees)",
        "Towards 90° a feature stops supporting its class. A line ends where under half of the "
        "feature is left.",
    ),
    "capacity": (
        "capacity (dimensions)",
        "Capacity falls as other features crowd into a feature's direction.",
    ),
}


def _trajectories(features: pd.DataFrame, shown: list[int]) -> list[Figure]:
    return [
        Figure(figures.trajectories(features, shown, column, axis), caption, half=True)
        for column, (axis, caption) in _PANELS.items()
        if features[features.feature.isin(shown)][column].notna().any()
    ]


def _table(features: pd.DataFrame) -> Table:
    old, new = (
        features.query(f"checkpoint == {end}").set_index("feature") for end in ("before", "after")
    )
    columns = {
        "fate": new.fate,
        "stability": new.stability,
        "blame": new.blame,
        "to new classes": new.blame_new if new.blame_new.any() else None,
        "supports": new.supports,
        "fires on": new.frequency,
        "strength": new.strength,
        "strength ratio": new.strength / old.strength,
        "R² before": new.recoverability_before,
        "R² after": new.recoverability,
        "capacity ratio": new.capacity / old.capacity,
        "drift (°)": new.drift_angle,
        "readout angle change (°)": new.readout_angle - old.readout_angle,
        "information": new.information,
    }
    by = new.blame if new.blame.notna().all() else new.frequency
    order = by[by.abs().nlargest(TABLE_ROWS).index].sort_values(ascending=False).index
    table = pd.DataFrame(columns).dropna(axis=1, how="all").loc[order]
    formats = dict.fromkeys(columns, "z.2f") | {"fires on": ".0%", "drift (°)": ".0f"}
    formats["readout angle change (°)"] = "+z.0f"
    caption = (
        f"Features at checkpoint {new.after.iloc[0]}; ratios are to checkpoint "
        f"{new.before.iloc[0]}. Trust those with a stability over {STABLE}. "
        "Click a heading to sort."
    )
    if len(table) < len(new):
        caption += f" These are {len(table)} of {len(new)}; features.parquet has all."
    return Table(table.reset_index(), caption, formats)
