"""An account in plain words, claiming no more than its intervals allow."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from cl_interp.features.account import MISALIGNMENTS, PARTS
from cl_interp.report.units import POINTS, amount, level
from cl_interp.result_files.description import Units
from cl_interp.result_files.tables import PROMPT_PARTS

SIZEABLE = 0.1
"""The share of the loss from which a cause is named."""
CANCELLING = 1.5
"""Misalignment's parts are not named if their sizes add up to this many times their sum."""
MEANINGS = {
    "competition": "newer classes win over the old ones",
    "misalignment": "the network still holds what it needs, but no longer reads it",
    "degradation": "no linear classifier gets it back from this layer",
    "shift": "a shift of the mean activation",
    "readout": "changes in the readout",
    "drift": "drift of the activations",
}
_NAMED_CLASSES = 4
_PROMPT_VERDICTS = {
    "choice": "wrong prompts are chosen",
    "overwriting": "old prompts were overwritten",
}


def listed(words: Sequence[str]) -> str:
    """ "a, b and c"."""
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"


def task_name(task: int, classes: Sequence[str]) -> str:
    """A task with its classes, or the first few of many."""
    if len(classes) > _NAMED_CLASSES + 1:
        classes = [*classes[:_NAMED_CLASSES], f"{len(classes) - _NAMED_CLASSES} more"]
    word = "class " if len(classes) == 1 else "classes "
    return f"Task {task} ({word if classes[0].isdigit() else ''}{listed(classes)})"


def headline(account: Mapping[str, Any], task: str, units: Units = POINTS) -> str:
    """The fall in the score of the `task` so named, and every sizeable cause of it."""
    change = (
        f"from {level(account['accuracy_before'], units)} to "
        f"{level(account['accuracy_after'], units)}"
    )
    if account["lost_high"] < 0:
        return f"{task} rose {change}: on balance nothing was forgotten."
    if account["lost_low"] <= 0:
        return f"{task} went {change}: no forgetting beyond the noise of its test {units.example}s."
    parts = _sizeable(account, PARTS, account["lost"])
    clauses = [clause for part in parts if (clause := _clause(account, part, units))]
    return " ".join([f"{task} fell {change}.", *(clauses or ["No one cause stands out."])])


def _sizeable(account: Mapping[str, Any], causes: Sequence[str], total: float) -> list[str]:
    large = (cause for cause in causes if abs(account[cause]) >= SIZEABLE * abs(total))
    return sorted(large, key=lambda cause: -account[cause])


def _clause(account: Mapping[str, Any], part: str, units: Units) -> str:
    value, low, high = (account[f"{part}{end}"] for end in ("", "_low", "_high"))
    if high < 0:
        return f"{part.capitalize()} eased, which gave back {amount(-value, units)} {units.unit}."
    if low <= 0 < value:
        return (
            f"{part.capitalize()} costs at most {amount(high, units)} {units.unit}, and may cost "
            "none."
        )
    if low <= 0:
        return ""
    size = f"{amount(value, units)} {units.unit} ({amount(low, units)} to {amount(high, units)})"
    split = _split(account, units) if part == "misalignment" else ""
    return f"{part.capitalize()} costs {size}: {MEANINGS[part]}{split}."


def _split(account: Mapping[str, Any], units: Units) -> str:
    total = account["misalignment"]
    if not sum(abs(account[cause]) for cause in MISALIGNMENTS) < CANCELLING * total:
        return ""
    sure = [x for x in _sizeable(account, MISALIGNMENTS, total) if account[f"{x}_low"] > 0]
    through = [f"{MEANINGS[cause]} ({amount(account[cause], units)})" for cause in sure]
    return f", because of {listed(through)}" if through else ""


def prompts(account: Mapping[str, Any], units: Units) -> str:
    """Whether the wrong prompt was chosen, or the right one overwritten."""
    choice, overwriting, head = (_cost(account[f"prompt_{x}"], units) for x in PROMPT_PARTS)
    sure = [x for x in _PROMPT_VERDICTS if account[f"prompt_{x}_low"] > 0]
    verdict = "Neither the choice of prompts nor their overwriting clearly costs anything"
    if sure:
        verdict = listed([_PROMPT_VERDICTS[x] for x in sure]).capitalize()
    return (
        f"{verdict}. {account['prompts_switched']:.0%} of the task's images now get other prompts, "
        f"which {choice}. The change in the prompts that they used to get {overwriting}. The head, "
        f"with its new classes, {head}."
    )


def _cost(value: float, units: Units) -> str:
    if not value:
        return "costs nothing"
    return f"{'costs' if value > 0 else 'gives back'} {amount(abs(value), units)} {units.unit}"


def cautions(account: Mapping[str, Any], units: Units) -> list[str]:
    """What else a reader must know before believing the headline."""
    found = []
    if not math.isnan(account.get("prompts_switched", math.nan)):
        found.append(prompts(account, units))
    if account["related"] and math.isnan(account["drift"]):
        frozen = account["unchanged_units"]
        found.append(
            "The backbone's width changes, so misalignment is not split."
            + (
                f" Its first {frozen} units are unchanged, as a frozen branch's are."
                if frozen
                else ""
            )
        )
    if not account["related"]:
        found.append(
            f"The units of checkpoints {account['before']} and {account['after']} are unrelated, "
            "as if the later had not been trained from the earlier, so misalignment is not split "
            "and no feature is restored."
        )
    if account["competition_low"] > 0 and account["competition"] >= SIZEABLE * account["lost"]:
        found.append(
            f"With a new head, fitted to all tasks' training {units.example}s, this task's "
            f"competition would be {amount(account['competition_refitted'], units)} {units.unit} "
            f"in place of {amount(account['competition'], units)}. Had the backbone also stayed "
            f"frozen, it would be {amount(account['competition_frozen'], units)}: more classes "
            "cost that much even when nothing is forgotten."
        )
    if not math.isnan(renewed := account["accuracy_batchnorm"]):
        found.append(
            f"Re-estimating BatchNorm's statistics on this task alone takes its {units.name} from "
            f"{level(account['accuracy_after'], units)} to {level(renewed, units)}."
        )
    return found
