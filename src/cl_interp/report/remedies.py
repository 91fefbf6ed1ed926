"""What to try, as far as the run's own measurements support it."""

from statistics import fmean

import pandas as pd

from cl_interp.data.examples import TOKEN
from cl_interp.report.sentences import SIZEABLE, listed
from cl_interp.report.units import POINTS, amount, level
from cl_interp.result_files.saved import SavedResult

WORTHWHILE = 0.25
"""The share of the loss that a remedy must win back to be advised."""


def remedies(result: SavedResult, accounts: pd.DataFrame) -> list[str]:
    """The best supported first, for the tasks of these accounts."""
    found = [*_prompts(result, accounts), *_batchnorm(result, accounts)]
    found += _new_head(result, accounts)
    return [*found, *_protect(result, accounts)][:2] or [
        "No one remedy stands out. Each task's page has its own causes."
    ]


def _new_head(result: SavedResult, accounts: pd.DataFrame) -> list[str]:
    """Heads are compared by final accuracy on the same tasks, and must not cost the others more
    than they win."""
    summary, units, tasks = result.summary, result.run.units, accounts.task.tolist()
    if result.run.manifest.is_one_data_set or units.example == TOKEN:
        if (readable := accounts.misalignment.mean()) < WORTHWHILE * accounts.lost.mean():
            return []
        return [
            "Refit what reads this layer. A linear map from the later activations to the earlier "
            f"ones, which are then read as before, wins back {amount(readable, units)} "
            f"{units.unit}, measured here."
        ]
    own, finals = summary["accuracy"][-1], {}
    if "probe_accuracy" in summary:
        finals[f"a linear head fitted to all training {units.example}s"] = summary[
            "probe_accuracy"
        ][-1]
    if result.run.manifest.classifier != "nearest_mean":
        finals[f"the nearest mean of each class's training {units.example}s"] = summary["metrics"][
            "nearest_mean_accuracy"
        ][-1]
    if "probes_repair" in result.tables:
        finals["a head repaired from the buffer, earlier checkpoints and class statistics"] = (
            result.tables["probes_repair"].repaired.tolist()
        )

    def on_these(row: list[float]) -> float:
        return fmean(row[task] for task in tasks)

    fall = fmean(summary["accuracy"][task][task] for task in tasks) - on_these(own)
    better = {
        name: on_these(row)
        for name, row in finals.items()
        if on_these(row) - on_these(own) > max(WORTHWHILE * fall, 0.01) and fmean(row) > fmean(own)
    }
    where = f"On the {len(tasks)} earlier tasks" if len(tasks) > 1 else f"On task {tasks[0]}"
    if better:
        ranked = sorted(better.items(), key=lambda item: -item[1])
        return [
            f"Replace the head, and leave the rest. {where}, final accuracy goes from "
            f"{on_these(own):.0%} to {listed([f'{x:.0%} with {name}' for name, x in ranked])}."
        ]
    if accounts.competition.mean() < 2 * WORTHWHILE * accounts.lost.mean():
        return []
    best = max(map(on_these, finals.values()), default=None)
    tried = (
        ""
        if best is None
        else f" the best new head reaches {best:.0%}, against {on_these(own):.0%}, and"
    )
    return [
        f"Expect little from a new head. {where},{tried} more classes cost "
        f"{amount(accounts.competition_frozen.mean(), units)} {units.unit} even with a frozen "
        "backbone and a refitted head. Only better features would win those back."
    ]


def _protect(result: SavedResult, accounts: pd.DataFrame) -> list[str]:
    units, gone = result.run.units, accounts.degradation.mean()
    if accounts.degradation_low.mean() <= 0 or gone < SIZEABLE * accounts.lost.mean():
        return []
    if probed := result.summary.get("probe_accuracy"):
        # A probe can beat the old head by as much as the layer has lost.
        own = [probed[-1][task] - result.summary["accuracy"][task][task] for task in accounts.task]
        if units.unit == POINTS.unit and fmean(own) > -gone / 2:
            return []
    return [
        "Protect the backbone while training, by replay, distillation or freezing layers. A new "
        f"head cannot win back the {amount(gone, units)} {units.unit} that are gone from the "
        "layer. This run does not test those methods."
    ]


def _batchnorm(result: SavedResult, accounts: pd.DataFrame) -> list[str]:
    """Statistics for each task help only a model that knows the task."""
    manifest, units = result.run.manifest, result.run.units
    renewed, now = accounts.accuracy_batchnorm.mean(skipna=False), accounts.accuracy_after.mean()
    knows_task = manifest.scenario == "task" or manifest.is_one_data_set
    if not (knows_task and renewed - now > WORTHWHILE * accounts.lost.mean()):
        return []
    return [
        "Keep BatchNorm's statistics for each task. Estimating them again on the old images takes "
        f"the same {units.name} from {level(now, units)} to {level(renewed, units)}."
    ]


def _prompts(result: SavedResult, accounts: pd.DataFrame) -> list[str]:
    advice = {
        "choice": "Improve how prompts are chosen. Giving each image the choice that it once got",
        "overwriting": "Freeze the prompts that old tasks use. Giving them their earlier values",
    }
    units, least = result.run.units, WORTHWHILE * accounts.lost.mean()
    return [
        f"{words} wins back {amount(gain, units)} {units.unit}, measured here."
        for part, words in advice.items()
        if f"prompt_{part}" in accounts and (gain := accounts[f"prompt_{part}"].mean()) > least
    ]
