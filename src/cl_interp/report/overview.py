"""The report's first screen: the run, the finding and the remedy, in everyday words."""

from dataclasses import dataclass

import pandas as pd

from cl_interp.accounts.pair import PairId
from cl_interp.data.examples import TOKEN
from cl_interp.features.account import PARTS, Estimate
from cl_interp.report import names, sentences
from cl_interp.report.accuracy import batch_caveat
from cl_interp.report.depth import entry_point
from cl_interp.report.language import costliest_tokens
from cl_interp.report.names import counted
from cl_interp.report.opening import collapsed_classes, identical_checkpoints, unlearned_tasks
from cl_interp.report.remedies import remedies
from cl_interp.report.task_section import pair_of
from cl_interp.report.theme import CAUSE_COLOURS
from cl_interp.report.units import amount, level
from cl_interp.result_files.saved import INITIAL, SavedResult

_CAUSES = {
    "competition": (
        "Newer classes win",
        "It still tells the old classes apart, but picks a newer one.",
    ),
    "misalignment": (
        "Still there, but not read",
        "The layer holds what it needs, but what follows no longer reads it.",
    ),
    "degradation": ("Gone from the layer", "No linear classifier gets it back from this layer."),
}
_TESTED = {
    "class": "It is tested among all the classes that it has seen.",
    "task": "It is told each {0}'s task, and tested among that task's classes.",
    "domain": "All tasks share their outputs, and it is not told the task of any {0}.",
}
_NAMED_CLASSES = 3


@dataclass(frozen=True)
class CauseBar:
    """One cause of the mean loss."""

    name: str
    title: str
    meaning: str
    amount: str
    share: float
    """The bar's length, from 0 to 1."""
    colour: str


@dataclass(frozen=True)
class Overview:
    """All that the first screen says."""

    run: str
    verdict: str
    finding: str
    cautions: list[str]
    causes: list[CauseBar]
    basis: str
    """What the causes are measured over."""
    remedies: list[str]
    worst: PairId | None
    """The account that lost most, if it or a part of it lost beyond doubt."""


def main_accounts(result: SavedResult) -> pd.DataFrame:
    """The accounts at the deepest site."""
    accounts = result.main_tables.accounts
    return accounts[accounts.site.isin(accounts.site.tolist()[-1:])]


def overview(result: SavedResult) -> Overview:
    """From each old task's account against the latest checkpoint that it is compared with."""
    accounts = main_accounts(result).drop_duplicates("task", keep="last")
    records, units = accounts.to_dict("records"), result.run.units
    cautions = [
        *identical_checkpoints(result, records),
        *unlearned_tasks(result),
        *batch_caveat(result),
    ]
    if accounts.empty:
        reason = (
            "No site has an account"
            if result.run.manifest.pairs
            else "No two checkpoints are compared"
        )
        final = result.summary["metrics"]["final_accuracy"]
        said = (
            f"The last checkpoint gets {final:.0%} of the test {units.example}s right, averaged "
            "over tasks."
        )
        return Overview(_run(result), f"{reason}.", said, cautions, [], "", [], None)
    lost, worst = mean_estimate(accounts, "lost"), accounts.loc[accounts.lost.idxmax()]
    forgot = lost.low > 0 or worst.lost_low > 0
    verdict = (
        "It forgot."
        if lost.low > 0
        else "One task lost ground."
        if forgot
        else "No forgetting was found."
    )
    finding = [_fall(result, accounts, lost)]
    if len(accounts) > 1 and worst.lost_low > 0:
        change = f"{level(worst.accuracy_before, units)} to {level(worst.accuracy_after, units)}"
        finding.append(
            f"{names.subject(result.run.manifest, int(worst.task))} lost most, from {change}."
        )
    if result.run.manifest.kind == TOKEN:
        parts = costliest_tokens(result, int(worst.task), bool(forgot))
    else:
        parts = _hardest_hit(result, accounts) if forgot else collapsed_classes(result, records)
    finding += parts
    if parts and not forgot:
        verdict = "On balance nothing was forgotten, but some things were."
    finding += _initial(result)
    if forgot and (where := entry_point(result)):
        finding.append(where)
    explained = accounts if lost.low > 0 else accounts.loc[[worst.name]]
    return Overview(
        _run(result),
        verdict,
        " ".join(finding),
        cautions,
        _bars(result, explained) if forgot else [],
        _basis(result, explained),
        remedies(result, explained) if forgot else [] if parts else ["Nothing needs mending."],
        pair_of(worst.to_dict()) if forgot or parts else None,
    )


def mean_estimate(accounts: pd.DataFrame, name: str) -> Estimate:
    """The mean over tasks, whose test images are independent."""
    mean, below, above = (
        accounts[name].mean(),
        *(
            ((accounts[name] - accounts[f"{name}_{end}"]) ** 2).sum() ** 0.5 / len(accounts)
            for end in ("low", "high")
        ),
    )
    if name == "lost" and len(accounts) > 1:  # A few lost examples give lopsided intervals.
        below = max(below, (below + above) / 2)
    if name == "degradation":  # Too few training images inflate every task's alike.
        below = mean - accounts.degradation_low.mean()
    return Estimate(float(mean), float(mean - below), float(mean + above))


def _run(result: SavedResult) -> str:
    manifest = result.run.manifest
    model, data = names.model_name(manifest), manifest.data_name or "the data"
    if manifest.is_one_data_set:
        ends = [names.checkpoint_name(manifest, s) for s in manifest.pairs[-1]]
        return f"{ends[0]} and {ends[1]} are compared on {data}. {manifest.preprocessing}"
    if manifest.kind == TOKEN:
        tasks = counted(len(manifest.classes), "task")
        return f"The language model, {model}, was saved after each of {tasks} of text, from {data}."
    sizes = sorted(set(map(len, manifest.classes)))
    classes = (
        counted(sizes[0], "class") if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]} classes"
    )
    source = f" from {data}" if manifest.data_name else ""
    order = ", one after another, and was saved after each" if len(manifest.classes) > 1 else ""
    rule = {"head": "", "nearest_mean": " It predicts the class whose mean is nearest."}
    return (
        f"The model, {model}, learned {counted(len(manifest.classes), 'task')} of {classes}{source}"
        f"{order}. {_TESTED[manifest.scenario].format(manifest.kind)}"
        + rule.get(manifest.classifier, " It predicts by the study's own classifier.")
    )


def _fall(result: SavedResult, accounts: pd.DataFrame, lost: Estimate) -> str:
    manifest, units = result.run.manifest, result.run.units
    before, after = (
        level(accounts[f"accuracy_{end}"].mean(), units) for end in ("before", "after")
    )
    verb = "fell" if lost.low > 0 else "rose" if lost.high < 0 else "went"
    tested = (result.run.tasks[task] for task in accounts.task)
    images = counted(sum(x.test_tokens or x.test_images for x in tested), f"test {units.example}")
    noise = ", which is within the noise" if verb == "went" and lost.value else ""
    if manifest.is_one_data_set:
        return f"On {images}, {units.name} {verb} from {before} to {after}{noise}."
    at_end = (accounts.after == len(manifest.classes) - 1).all()
    if len(accounts) == 1:
        where, when = (
            names.subject(manifest, int(accounts.task.iloc[0])).replace("Task", "On task", 1),
            "it",
        )
    else:
        where, when = f"Averaged over {len(accounts)} earlier tasks", "each"
    later = "at the end" if at_end else "at the checkpoint that it is compared with"
    return (
        f"{where}, {units.name} on {images} {verb} from {before} when {when} was learned to "
        f"{after} {later}{noise}."
    )


def _hardest_hit(result: SavedResult, accounts: pd.DataFrame) -> list[str]:
    manifest, classes = result.run.manifest, result.catalogue.classes
    classes = classes[classes.task.isin(accounts.task)].eval("fall = before - after")
    said = []
    for row in classes[classes.fall > 0].nlargest(_NAMED_CLASSES, "fall").itertuples():
        name = manifest.names[row.label]
        name = f"class {name}" if name[:1].isdigit() else name
        if manifest.scenario == "domain" and not manifest.is_one_data_set:
            name += f" in task {row.task}"
        said.append(f"{name} ({row.before:.0%} to {row.after:.0%})")
    return [f"Accuracy fell furthest on {sentences.listed(said)}."] if said else []


def _initial(result: SavedResult) -> list[str]:
    if INITIAL not in result.summary:
        return []
    first, *_, last = result.summary[INITIAL]["accuracy"]
    return [f"On what it knew before the first task, accuracy went from {first:.0%} to {last:.0%}."]


def _bars(result: SavedResult, accounts: pd.DataFrame) -> list[CauseBar]:
    units = result.run.units
    parts = (
        PARTS
        if result.run.manifest.scenario == "class" or accounts.competition.any()
        else PARTS[1:]
    )
    means = {part: mean_estimate(accounts, part) for part in parts}
    whole = sum(max(x.value, 0) for x in means.values())

    def words(x: Estimate) -> str:
        if x.high < 0:
            return f"gave back {amount(-x.value, units)}"
        return (
            f"{amount(x.value, units)} {units.unit if x.low > 0 or not x.value else '(may be 0)'}"
        )

    return [
        CauseBar(part, *_CAUSES[part], words(x), max(x.value, 0) / whole, CAUSE_COLOURS[part])
        for part, x in sorted(means.items(), key=lambda item: -item[1].value)
    ]


def _basis(result: SavedResult, accounts: pd.DataFrame) -> str:
    units, site = result.run.units, accounts.site.iloc[0]
    over = f"averaged over the {len(accounts)} tasks" if len(accounts) > 1 else "by cause"
    if len(accounts) == 1 and not result.run.manifest.is_one_data_set:
        over = f"on task {accounts.task.iloc[0]}"
    layer = "the last layer before the head" if site == "features" else f"the layer {site}"
    return (
        f"The {amount(accounts.lost.mean(), units)} {units.unit} lost, {over}, as seen at {layer}."
    )
