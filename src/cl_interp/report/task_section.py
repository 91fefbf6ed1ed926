"""The report's section on one old task at one site."""

import pandas as pd
from torch import Tensor

from cl_interp.accounts.faces import best_ranking, leading, restored_by
from cl_interp.dictionaries.pair import Pair
from cl_interp.features.stability import STABLE
from cl_interp.report import figures, sentences
from cl_interp.report.galleries import feature_gallery, forgotten_gallery
from cl_interp.report.page import Block, Figure, Section, Table

TABLE_ROWS, LINES = 200, 6
_KINDS = {
    "blame": "most blamed features",
    "blame_own": "features whose own change cost most",
    "strength": "strongest features",
}


def task_section(pair: Pair, thumbnails: Tensor | None, folded: bool) -> Section:
    """The account, its causal test, and the features and images behind it."""
    own = {
        name: table[
            (table.site == pair.site) & (table.before == pair.before) & (table.after == pair.after)
        ]
        for name, table in pair.context.findings["features"].tables.items()
    }
    title = f"Task {pair.task}, checkpoint {pair.before} to {pair.after}, at {pair.site}"
    blocks: list[Block | str] = []
    finding = "A skip connection bypasses this site, so it has features but no account."
    if len(own["accounts"]):
        finding = sentences.headline(account := own["accounts"].iloc[0].to_dict())
        blocks += [
            " ".join(sentences.cautions(account)),
            *_account_blocks(account, own["restoration"]),
        ]
    if len(features := own["features"]):
        by = best_ranking(own["restoration"])
        shown = leading(features[features.checkpoint == pair.after], by)
        blocks += [_trust(shown, by, own["dictionaries"].iloc[0])]
        if thumbnails is not None and len(own["faces"]):
            blocks.append(feature_gallery(pair.context, thumbnails, shown, own["faces"]))
        blocks += [
            *_trajectories(features, shown.feature.tolist()[:LINES]),
            _table(features, by, pair),
        ]
    if thumbnails is not None and len(own["confusions"]):
        gallery = forgotten_gallery(thumbnails, own["confusions"])
        count = f"{own['confusions'].forgotten.sum()} went from right to wrong."
        blocks.append(Section("Forgotten images", count, [gallery], folded=len(gallery.strips) > 5))
    return Section(title, finding, [block for block in blocks if block != ""], folded)


def _account_blocks(account: dict, restoration: pd.DataFrame) -> list[Block | str]:
    restore, damage = (restoration[restoration.edit == edit] for edit in ("restore", "damage"))
    count = (scores := restored_by(restoration)).name
    said = (
        f"Giving the {count} most blamed features their old directions back takes the later "
        f"checkpoint from {account['accuracy_after']:.0%} to {scores['blame']:.0%}; the {count} of "
        f"most variance reach {scores['variance']:.0%}, and {count} random ones "
        f"{scores['random']:.0%}."
    )
    if scores["blame"] < max(scores["variance"], scores["random"]) - 0.01:
        said += " So blame fails its causal test here."
    if best_ranking(restoration) == "blame_own":
        said += (
            " Blame also counts what a changed readout, or another rival, makes of a feature. "
            f"Restoring cannot undo that: the {count} whose own change cost most reach "
            f"{scores['own']:.0%}, so those are shown below."
        )
    return [
        Figure(
            figures.waterfall(account),
            "Each bar is the accuracy that one cause takes or gives. Whiskers span 95% of "
            "resampled test sets under each dictionary.",
        ),
        said if count and account["lost_low"] > 0 else "",
        Figure(
            figures.restoration_curves(restore, "features restored", account["accuracy_before"]),
            "If blame is causal, the blue line reaches the old accuracy (dotted) first.",
            half=True,
        ),
        Figure(
            figures.restoration_curves(damage, "features damaged", account["accuracy_after"]),
            "The converse: the same damage, done to the old checkpoint, should bring it down to "
            "the dotted line.",
            half=True,
        ),
    ]


def _trust(shown: pd.DataFrame, by: str, quality: pd.Series) -> str:
    stable = int((shown.stability > STABLE).sum())
    kind = _KINDS[by]
    if shown.empty:
        verdict = "No feature is to blame."
    elif stable == 0:
        verdict = (
            f"None of the {len(shown)} {kind} comes back in independent fits: treat "
            "them as accidents of this dictionary."
        )
    else:
        verdict = (
            f"{stable} of the {len(shown)} {kind} come back in independent fits "
            f"(stability over {STABLE})."
        )
    verdict += (
        f" The dictionary has {quality.features} features and leaves {quality.fvu:.1%} of the "
        "variance unexplained."
    )
    if quality.background:
        verdict += (
            f" Of what it explains, {quality.background_variance:.0%} is background, too faint to "
            "divide into features; the account covers that too."
        )
    if quality.background and pd.notna(rest := quality.background_blame_own):
        mostly = rest > max(quality.features_blame_own, 0)
        verdict += (
            f" Together the features' own changes cost {quality.features_blame_own:z.2f} of the "
            f"mean margin, and the background's {rest:z.2f}"
            f"{', so these features tell the lesser part of the story' * bool(mostly)}."
        ).replace("-", "−")
    return verdict


def _trajectories(features: pd.DataFrame, shown: list[int]) -> list[Figure]:
    first = features[features.checkpoint == features.before].set_index("feature")
    features = features.assign(gain=features.capacity - features.feature.map(first.capacity))
    panels = [
        (
            "strength",
            "strength (activation units)",
            "A feature fades as its direction gets shorter. Between the first and last "
            "checkpoints these are lower bounds.",
        ),
        (
            "gain",
            "change in capacity (dimensions)",
            "Capacity falls as other features crowd into a feature's direction.",
        ),
        (
            "readout_angle",
            "readout angle (degrees)",
            "Towards 90° a feature stops supporting its class; beyond, it opposes it.",
        ),
        (
            "drift_angle",
            "drift angle (degrees)",
            "How far each feature has turned from where it was learned.",
        ),
    ]
    return [
        Figure(figures.trajectories(features, shown, column, axis), caption, half=True)
        for column, axis, caption in panels
        if features[features.feature.isin(shown)][column].notna().any()
    ]


def _table(features: pd.DataFrame, by: str, pair: Pair) -> Table:
    old, new = (features[features.checkpoint == s].set_index("feature") for s in pair.ends)
    columns = {
        "fate": new.fate,
        "stability": new.stability,
        "blame": new.blame,
        "to new classes": new.blame_new if new.blame_new.any() else None,
        "by own change": new.blame_own if (new.blame_own - new.blame).abs().max() > 0.005 else None,
        "supports": new.supports,
        "fires on": new.frequency,
        "strength": new.strength,
        "strength ratio": new.strength / old.strength,
        "capacity ratio": new.capacity / old.capacity,
        "drift (°)": new.drift_angle,
        "readout angle change (°)": new.readout_angle - old.readout_angle,
        "hull ratio": new.hull_ratio,
        "information": new.information,
    }
    chosen = new.loc[new[by].abs().nlargest(TABLE_ROWS).index]
    chosen = chosen.assign(stable=chosen.stability > STABLE)
    order = chosen.sort_values(["stable", by], ascending=False).index
    table = pd.DataFrame(columns).dropna(axis=1, how="all").loc[order]
    formats = dict.fromkeys(columns, "z.2f") | {"fires on": ".0%", "drift (°)": ".0f"}
    formats["readout angle change (°)"] = "+z.0f"
    caption = (
        f"Features at checkpoint {pair.after}, stable ones first; ratios are to checkpoint "
        f"{pair.before}. Click a heading to sort."
    )
    if len(table) < len(new):
        caption += f" These are {len(table)} of {len(new)}; features.parquet has all."
    return Table(table.reset_index(), caption, formats)
