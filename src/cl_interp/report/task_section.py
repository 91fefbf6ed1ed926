"""The report's section on one old task at one site."""

import pandas as pd
from torch import Tensor

from cl_interp.accounts.faces import leading
from cl_interp.dictionaries.pair import Pair
from cl_interp.features.stability import STABLE
from cl_interp.report import figures, sentences
from cl_interp.report.galleries import feature_gallery, forgotten_gallery
from cl_interp.report.page import Block, Figure, Section, Table

TABLE_ROWS, LINES = 200, 6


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
        shown = leading(features[features.checkpoint == pair.after])
        blocks += [_trust(shown, own["dictionaries"].iloc[0])]
        if thumbnails is not None and len(own["faces"]):
            blocks.append(feature_gallery(pair.context, thumbnails, shown, own["faces"]))
        blocks += [*_trajectories(features, shown.feature.tolist()[:LINES]), _table(features, pair)]
    if thumbnails is not None and len(own["confusions"]):
        gallery = forgotten_gallery(thumbnails, own["confusions"])
        count = f"{own['confusions'].forgotten.sum()} went from right to wrong."
        blocks.append(Section("Forgotten images", count, [gallery], folded=len(gallery.strips) > 5))
    return Section(title, finding, [block for block in blocks if block != ""], folded)


def _account_blocks(account: dict, restoration: pd.DataFrame) -> list[Block | str]:
    restore, damage = (restoration[restoration.edit == edit] for edit in ("restore", "damage"))
    count = restore.features[restore.features <= 10].max()
    scores = restore[restore.features == count].set_index("order").accuracy
    said = (
        f"Giving the {count} most blamed features their old directions back takes the later "
        f"checkpoint from {account['accuracy_after']:.0%} to {scores['blame']:.0%}; the {count} of "
        f"most variance reach {scores['variance']:.0%}, and {count} random ones "
        f"{scores['random']:.0%}."
    )
    if scores["blame"] < max(scores["variance"], scores["random"]) - 0.01:
        said += " So blame fails its causal test here."
    if scores["own"] > scores["blame"] + 0.01:
        said += (
            " Blame also counts what a changed readout, or another rival, makes of a feature. "
            f"Restoring cannot undo that: the {count} whose own change cost most reach "
            f"{scores['own']:.0%}."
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


def _trust(shown: pd.DataFrame, quality: pd.Series) -> str:
    stable = int((shown.stability > STABLE).sum())
    kind = "most blamed" if shown.blame.notna().any() else "strongest"
    if shown.empty:
        verdict = "No feature is to blame."
    elif stable == 0:
        verdict = (
            f"None of the {len(shown)} {kind} features comes back in independent fits: treat "
            "them as accidents of this dictionary."
        )
    else:
        verdict = (
            f"{stable} of the {len(shown)} {kind} features come back in independent fits "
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
    if quality.background and pd.notna(quality.background_blame):
        mostly = quality.background_blame > max(quality.features_blame, 0)
        verdict += (
            f" Blame sums to {quality.features_blame:z.2f} over the features and "
            f"{quality.background_blame:z.2f} over the background"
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


def _table(features: pd.DataFrame, pair: Pair) -> Table:
    old, new = (features[features.checkpoint == s].set_index("feature") for s in pair.ends)
    columns = {
        "fate": new.fate,
        "stability": new.stability,
        "blame": new.blame,
        "to new classes": new.blame_new if new.blame_new.any() else None,
        "by own change": new.blame_own,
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
    chosen = new.loc[new.blame.abs().fillna(new.strength).nlargest(TABLE_ROWS).index]
    chosen = chosen.assign(stable=chosen.stability > STABLE)
    order = chosen.sort_values(["stable", "blame"], ascending=False).index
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
