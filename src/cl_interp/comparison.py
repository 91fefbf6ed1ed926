"""Several finished runs side by side: which cause does a method remove?"""

import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from cl_interp.errors import InputError
from cl_interp.features.account import PARTS
from cl_interp.features.intervals import half_width
from cl_interp.report.figures import stacked_causes
from cl_interp.report.page import Block, Figure, Section, Table, page
from cl_interp.report.publishing import publish_page
from cl_interp.report.units import POINTS, amount, factor
from cl_interp.result_files.description import Units
from cl_interp.result_files.summary import FORMAT, SUMMARY, read_summary
from cl_interp.store.folder import Folder
from cl_interp.store.manifest import MANIFEST

_SEED = re.compile(r"[-_./ ]*seed[-_= ]?\d+", re.IGNORECASE)
_ACCURACIES = ["first accuracy", "final accuracy", "average incremental accuracy"]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It displays in a notebook."""

    finding: str
    table: pd.DataFrame
    """A row for each method: each cause, averaged over tasks and seeds, and its 95% `_noise`."""
    section: Section

    def _repr_html_(self) -> str:
        return self.section._repr_html_()


def compare(runs: Sequence[str | Path], out: str | Path | None = None) -> Comparison:
    """Compare runs' accounts with the first's. Folders whose names differ only in `seed<n>` are
    one method. With `out`, also write `report.html` and `summary.json` there."""
    folders = list(dict.fromkeys(Path(run).resolve() for run in runs))
    if len(folders) < 2:
        raise InputError("A comparison needs the folders of two or more different runs.")
    summaries = [read_summary(folder) for folder in folders]
    units = _shared_units(summaries)
    sites = [[account["site"] for account in summary["accounts"]] for summary in summaries]
    shared = [site for site in sites[0] if all(site in others for others in sites)]
    if not shared:
        raise InputError(
            "The runs have no site with an account in common. Give each the same `sites`."
        )
    site = shared[-1]  # the deepest
    root = Path(os.path.commonpath([folder.parent for folder in folders]))
    names = [folder.relative_to(root).as_posix() for folder in folders]
    causes = _shared_causes(summaries, site)
    quantities = ["lost", *causes]
    each = pd.DataFrame(_row(summary, site, quantities) for summary in summaries).set_axis(
        pd.Index(names, name="run")
    )
    cautions = _mismatches(names, summaries)
    comparison = _comparison(each, site, causes, units, cautions)
    if out is not None:
        saved = {"runs": each.reset_index().to_dict("records")}
        saved |= {"metric": units.model_dump(), "cautions": cautions}
        _write(comparison, site, saved, Folder(out))
    return comparison


def load_comparison(folder: Path) -> Comparison | None:
    """The comparison that was written into a folder, or None if that holds something else."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads((folder / SUMMARY).read_bytes())
        # Format 1 has only the methods, which then stand for their runs.
        each = pd.DataFrame(saved.get("runs") or saved["methods"]).rename(columns={"method": "run"})
        each = each.set_index("run").drop(columns="runs", errors="ignore").astype(float)
        causes = [x for x in each if f"{x}_noise" in each and x != "lost"]
        units = Units(**saved.get("metric", {}))
        return _comparison(each, saved["site"], causes, units, saved.get("cautions", []))
    return None


def _comparison(
    each: pd.DataFrame, site: str, causes: list[str], units: Units, cautions: list[str]
) -> Comparison:
    """From a row for each run."""
    quantities = ["lost", *causes]
    methods = pd.Index([_SEED.sub("", x).strip("/_-") or "all" for x in each.index], name="method")
    table = each.groupby(methods, sort=False).apply(_pooled, quantities)
    verdicts = [_verdict(table, method, causes, units) for method in table.index[1:]]
    finding, *others = verdicts or [_alone(table, units)]
    shown = (100 * each.reindex(columns=_ACCURACIES)).join(factor(units) * each[quantities])
    finding = " ".join([*cautions, finding, *_ranking(table)])
    blocks: list[Block | str] = [
        *others,
        Figure(
            stacked_causes(table, "method", causes, units=units),
            f"{units.name.capitalize()} lost at the site {site}, by cause, averaged over old "
            "tasks: a method removes the colours that shrink.",
            name="methods",
        ),
        Table(
            shown.reset_index(),
            f"Each run, with losses in {units.unit}. First accuracy is on each task as it was "
            "learned: a method that learns less has less to lose.",
            dict.fromkeys(each.columns, ".1f" if units.unit == POINTS.unit else ".3f"),
            name="runs",
        ),
    ]
    return Comparison(finding, table.reset_index(), Section("Finding", finding, blocks))


def _shared_units(summaries: list[dict[str, Any]]) -> Units:
    first, *others = dict.fromkeys(Units(**summary.get("metric", {})) for summary in summaries)
    if others:
        raise InputError(
            f"One run accounts for {first.name} and another for {others[0].name}. Give each the "
            "same `metric`."
        )
    return first


def _shared_causes(summaries: list[dict[str, Any]], site: str) -> list[str]:
    """The finest causes that all runs have. Those of different formats are defined differently."""
    if len({summary["format"] for summary in summaries}) > 1:
        return []
    found = [x["causes"] for summary in summaries for x in summary["accounts"] if x["site"] == site]
    return list(PARTS if any(None in causes.values() for causes in found) else found[0])


def _row(summary: dict[str, Any], site: str, quantities: Sequence[str]) -> dict[str, float]:
    accounts = [account for account in summary["accounts"] if account["site"] == site]
    row = {
        "first accuracy": fmean(scores[task] for task, scores in enumerate(summary["accuracy"])),
        "final accuracy": fmean(summary["accuracy"][-1]),
        "average incremental accuracy": _incremental(summary),
    }
    for name in quantities:
        row[name] = fmean((account | account["causes"])[name] for account in accounts)
        halves = [
            (high - low) / 2 for low, high in (account["intervals"][name] for account in accounts)
        ]
        row[f"{name}_noise"] = sum(half**2 for half in halves) ** 0.5 / len(halves)
    return row


def _incremental(summary: dict[str, Any]) -> float:
    """A summary from before there were `metrics` does not say how large its tasks are."""
    return summary.get("metrics", {}).get("average_incremental_accuracy", math.nan)


def _ranking(table: pd.DataFrame) -> list[str]:
    ranked = table["final accuracy"].sort_values(ascending=False, kind="stable")
    order = ", ".join(f"{name} {accuracy:.1%}" for name, accuracy in ranked.items())
    return [f"By final accuracy: {order}."] if len(table) > 1 else []


def _pooled(seeds: pd.DataFrame, quantities: Sequence[str]) -> pd.Series:
    """Means over seeds. Noise is that of the test images, or of the seeds where that is larger."""
    pooled = seeds.mean()
    for name in quantities if len(seeds) > 1 else ():
        pooled[f"{name}_noise"] = max(pooled[f"{name}_noise"], half_width(seeds[name]))
    return pd.concat([pd.Series({"runs": len(seeds)}), pooled])


def _verdict(table: pd.DataFrame, name: str, causes: Sequence[str], units: Units) -> str:
    base, run = table.iloc[0], table.loc[name]
    change = {x: run[x] - base[x] for x in causes}
    sure = [
        x
        for x in causes
        if abs(change[x]) > (run[f"{x}_noise"] ** 2 + base[f"{x}_noise"] ** 2) ** 0.5
    ]
    moved = [
        f"{'removes' if change[x] < 0 else 'adds'} {amount(abs(change[x]), units)} of {x}"
        for x in sorted(sure, key=change.__getitem__)
    ]
    said = f"it {', '.join(moved)}" if moved else "no cause differs beyond the noise"
    if not causes:
        said = (
            "their causes cannot be compared, because an earlier release wrote some of them. Bring "
            "such a folder up to date with `cl-interp run FOLDER --out FOLDER`"
        )
    return (
        f"{name} loses {amount(run.lost, units)} {units.unit} a task, against "
        f"{amount(base.lost, units)} for {base.name}: {said}."
    )


def _alone(table: pd.DataFrame, units: Units) -> str:
    run = table.iloc[0]
    return (
        f"These {run.runs:.0f} seeds lose {amount(run.lost, units)} ± "
        f"{amount(run.lost_noise, units)} {units.unit} a task."
    )


def _mismatches(names: list[str], summaries: list[dict[str, Any]]) -> list[str]:
    def setting(summary: dict[str, Any]) -> list[Any]:
        pairs = {(account["before"], account["after"]) for account in summary["accounts"]}
        return [summary["scenario"], summary["tasks"], pairs]

    odd = [
        name
        for name, x in zip(names, summaries, strict=True)
        if setting(x) != setting(summaries[0])
    ]
    if not odd:
        return []
    return [
        f"Not like for like: {', '.join(odd)} and {names[0]} differ in scenario, tasks or pairs."
    ]


def _write(comparison: Comparison, site: str, saved: dict[str, Any], folder: Folder) -> None:
    if (folder.path / MANIFEST).exists():
        raise InputError(f"{folder.path} holds a run. Choose another folder for the comparison.")
    summary = {"format": FORMAT, "site": site, "methods": comparison.table.to_dict("records")}
    publish_page(folder, page("Runs compared", [comparison.section]), summary | saved)
