"""The report's section on one old task at one site."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from cl_interp.accounts.pair import PairId
from cl_interp.data.examples import TOKEN
from cl_interp.features.blame import SHOWN
from cl_interp.features.stability import STABLE
from cl_interp.report import figures, names, sentences
from cl_interp.report.language import sample_caveat
from cl_interp.report.page import Block, Figure, Section, Widget
from cl_interp.report.units import amount, level, within
from cl_interp.result_files.description import Units
from cl_interp.result_files.saved import SavedResult
from cl_interp.result_files.tables import MainTables

FEW_FEATURES = 10


def pair_of(row: Mapping[str, Any]) -> PairId:
    """The pair that a row of one of the main tables is about."""
    return PairId(int(row["task"]), row["site"], int(row["before"]), int(row["after"]))


def task_section(result: SavedResult, pair: PairId) -> Section:
    """The account, the features and images behind it, and their causal test."""
    own, units, manifest = result.main_tables.of_pair(pair), result.run.units, result.run.manifest
    blocks: list[Block | str] = []
    name = f"task-{pair.task}-{pair.site}-{pair.after}"
    images = names.counted(result.run.tasks[pair.task].test_images, f"test {units.example}")
    finding = "A skip connection bypasses this site, so it has features but no account."
    if len(own.accounts):
        account = own.accounts.iloc[0].to_dict()
        finding = sentences.headline(account, names.subject(manifest, pair.task), units)
        caption = (
            f"Each bar is the {units.name} that one cause takes or gives on the {images}, from "
            f"checkpoint {pair.before} to checkpoint {pair.after}, with its 95% interval."
        )
        if manifest.kind == TOKEN:
            caption = (
                "Each bar is what one cause takes or gives, with its 95% interval. "
                f"{sample_caveat(result, pair.task)}"
            )
        waterfall = Figure(figures.waterfall(account, units), caption, name=f"{name}-account")
        blocks += [waterfall, *sentences.cautions(account, units)]
    features = f"{reproducibility(own)} {_coverage(own, units)}".strip()
    blocks += [Widget("classes", pair), Section("Features", features, [Widget("concepts", pair)])]
    if len(own.restoration):
        said, *curves = _restoration(own, units, name)
        blocks.append(Section("Is the blame causal?", str(said), curves))
    blocks.append(Widget("forgotten", pair))
    title = f"Task {pair.task}, checkpoint {pair.before} to {pair.after}, at {pair.site}"
    return Section(title, finding, blocks)


def shown_features(own: MainTables) -> pd.DataFrame:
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
    said = f"{count} recur in dictionaries of disjoint halves of the data"
    if len(shown := shown_features(own)):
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
    lost = account.task_accuracy_before - account.task_accuracy_after
    if account.lost_low <= 0 or math.isnan(account.covered):
        return ""
    if lost < 0.01:
        return f"Next to nothing is lost{within(units)}, for the features to cover."
    return (
        f"The loss{within(units)} is {amount(lost, units)} {units.unit}. Giving the "
        "earlier checkpoint the later directions of all the features, and changing nothing else, "
        f"costs {amount(account.covered, units)}."
    )


def _restoration(own: MainTables, units: Units, name: str) -> list[Block | str]:
    account, table = own.accounts.iloc[0], own.restoration
    restore, damage = (table[table.edit == edit] for edit in ("restore", "damage"))
    some = restore[restore.features <= SHOWN]
    scores = some.pivot(index="features", columns="order", values="task_accuracy").iloc[-1]
    said = (
        f"Giving the {scores.name} most blamed features their old directions back, from the later "
        f"checkpoint alone, takes its {units.name}{within(units)} from "
        f"{level(account.task_accuracy_after, units)} to {level(scores['blame'], units)}. Those "
        f"of most variance reach {level(scores['variance'], units)}, random ones "
        f"{level(scores['random'], units)}, and the same features given to the wrong "
        f"{units.example}s {level(scores['shuffled'], units)}."
    )
    if scores["blame"] < scores.drop("blame").max() - 0.01:
        said += " So blame does worse than a control here."
    if len(gains := own.specificity.dropna()):
        said += (
            f" Restored alone, each changes {units.name} on average by "
            f"{amount(gains.accuracy_gain_firing.mean(), units)} {units.unit} on the "
            f"{units.example}s where it fires, and by "
            f"{amount(gains.accuracy_gain_elsewhere.mean(), units)} elsewhere."
        )
    lost = account.task_accuracy_before - account.task_accuracy_after
    return [
        said
        if scores.name and account.lost_low > 0 and lost >= 0.01
        else f"Next to nothing is lost{within(units)}, for the features to win back.",
        Figure(
            figures.restoration_curves(
                restore, "features restored", account.task_accuracy_before, units
            ),
            f"If blame is causal, the blue line rises first towards the old {units.name} (dotted).",
            half=True,
            name=f"{name}-restoration",
        ),
        Figure(
            figures.restoration_curves(
                damage, "features damaged", account.task_accuracy_after, units
            ),
            "The converse: the same change, made to the old checkpoint, should bring it down to "
            "the dotted line.",
            half=True,
            name=f"{name}-damage",
        ),
    ]
