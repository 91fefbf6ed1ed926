"""An account in plain words, claiming no more than its intervals allow."""

import math
from collections.abc import Mapping
from typing import Any

from cl_interp.features.account import CAUSES

UNEXPLAINED_LIMIT = 0.02
PHRASES = {
    "competition": "newer classes winning over the old ones",
    "fading": "features fading",
    "rotation": "features turning away from their readout",
    "shift": "a shift of the mean activation",
    "readout": "changes in the readout",
    "unexplained": "changes that the dictionary does not explain",
    "features": "features fading or turning (the two cannot be told apart)",
}
GROWN = {
    "fading": "features changing in strength, though most grew",
    "features": "features turning or changing in strength (the two cannot be told apart)",
}


def points(share: float) -> str:
    """A share of the test images in percentage points."""
    return f"{100 * share:.0f}" if abs(share) >= 0.015 else f"{100 * share:.1f}"


def headline(account: Mapping[str, Any]) -> str:
    """The fall in accuracy, and its main causes."""
    before, after, lost = account["accuracy_before"], account["accuracy_after"], account["lost"]
    task, change = f"Task {account['task']}", f"from {before:.0%} to {after:.0%}"
    ending = ", and the layer largely turned as a whole." if turned_as_a_whole(account) else "."
    if account["lost_high"] < 0:
        return f"{task} rose {change}: on balance nothing was forgotten{ending}"
    if account["lost_low"] <= 0:
        return f"{task} went {change}: no forgetting beyond the noise of its test images{ending}"
    if not (main := main_causes(account)):
        return f"{task} fell {change}; no single cause stands out from the noise{ending}"

    # Growing by unequal factors upsets a readout just as fading does.
    phrases = PHRASES | (GROWN if account["growth"] > 1.1 else {})

    def clause(cause: str) -> str:
        low, high = points(account[f"{cause}_low"]), points(account[f"{cause}_high"])
        amount = points(account[cause])
        if cause != main[0]:
            return f"{amount} ({low} to {high}) are {phrases[cause]}"
        if account[cause] > lost + 0.005:
            return f"{phrases[cause]} cost even more, {amount} points ({low} to {high})"
        return f"{amount} of those points ({low} to {high}) are {phrases[cause]}"

    return f"{task} fell {change}; {', '.join(map(clause, main))}{ending}"


def main_causes(account: Mapping[str, Any]) -> list[str]:
    """The largest cause that is surely above zero, and others that are surely a real part too."""
    candidates = list(CAUSES)
    if account["rotation_over_fading_low"] <= 0 <= account["rotation_over_fading_high"]:
        candidates = [
            "features",
            *(cause for cause in CAUSES if cause not in ("fading", "rotation")),
        ]
    sure = sorted((x for x in candidates if account[f"{x}_low"] > 0), key=lambda x: -account[x])
    return [
        cause
        for cause in sure
        if account[cause] >= 0.2 * account["lost"]
        or account[f"{cause}_high"] >= account[f"{sure[0]}_low"]
    ][:3]


def turned_as_a_whole(account: Mapping[str, Any]) -> bool:
    """Whether features turned, and one rigid rotation wins most of the loss back."""
    among_old = account["lost"] - account["competition"]
    left = account["accuracy_before"] - account["accuracy_aligned"]
    turned = account["rotation_low"] > 0 and account["rotation"] > max(among_old / 3, 0.02)
    return turned and left < max(among_old, account["rotation"]) / 2


def cautions(account: Mapping[str, Any]) -> list[str]:
    """What else a reader must know before believing the headline."""
    found = []
    if turned_as_a_whole(account):
        found.append(
            "After one rigid rotation back, the old readout scores "
            f"{account['accuracy_aligned']:.0%}, so read single features as parts of one turn of "
            "the layer."
        )
    if abs(account["unexplained"]) > UNEXPLAINED_LIMIT:
        found.append(f"The dictionary leaves {points(account['unexplained'])} points unexplained.")
    if not math.isnan(gain := account["accuracy_batchnorm"] - account["accuracy_after"]):
        verb = f"wins back {points(gain)} points" if gain > 0 else "wins nothing back"
        found.append(
            f"Re-estimating BatchNorm's statistics on this task alone {verb} "
            f"({account['accuracy_batchnorm']:.0%})."
        )
    return found
