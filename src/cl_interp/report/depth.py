"""The report's section on the layer in which forgetting enters."""

import pandas as pd
from natsort import natsorted

from cl_interp.features.account import CAUSES
from cl_interp.models.sites import FEATURES
from cl_interp.report import figures
from cl_interp.report.page import Figure, Section
from cl_interp.report.units import amount, within
from cl_interp.result_files.saved import SavedResult


def depth_section(result: SavedResult) -> list[Section]:
    """The account at each site, if there are several."""
    profile, units, sampled = _profile(result), result.run.units, result.main_tables.depth
    if len(profile) < 2:
        return []
    if profile.readout.isna().any():
        finding = "Some checkpoints' units are unrelated, so the loss cannot be traced by depth."
    else:
        nothing = (
            f"No loss{within(units)} stands out from the noise, so there is nothing to locate."
        )
        finding = entry_point(result) or nothing
    caption = (
        "The account at each site, from shallow to deep, averaged over tasks. Green is what the "
        "later layers are still to do: forgetting enters where green gives way to the other "
        "colours."
    )
    if len(sampled):
        caption += (
            f" The blocks' causes come from at most {sampled.images.max()} test images a task, and "
            "are scaled to the loss on all of them."
        )
    figure = Figure(figures.stacked_causes(profile, "site", units=units), caption, name="depth")
    return [Section("Depth", finding, [figure])]


def entry_point(result: SavedResult) -> str | None:
    """A sentence on where most of the loss within the tasks enters, if that can be told."""
    profile, units, accounts = _profile(result), result.run.units, _accounts(result)
    if len(profile) < 2 or profile.readout.isna().any():
        return None
    # At a site, all that is not the readout's or competition has already happened.
    arrived = profile.lost - profile.readout - profile.competition
    steps = arrived.diff().fillna(arrived)
    steps = steps.rename({steps.index[0]: f"{steps.index[0]} or before"})
    last = profile.index[-1]
    steps["the head" if last == FEATURES else f"the layers after {last}"] = profile.readout.iloc[-1]
    most, total = steps.max(), steps.sum()
    beyond_doubt = (accounts.misalignment_low > 0) | (accounts.degradation_low > 0)
    if total < 0.005 or not beyond_doubt.any():
        return None
    averaged = ", averaged over tasks" if accounts.task.nunique() > 1 else ""
    how = "Most forgetting enters" if 2 * most > total else "Forgetting is spread, and enters most"
    return (
        f"{how} at {steps.idxmax()}: {amount(most, units)} of the {amount(total, units)} "
        f"{units.unit} lost{within(units)}{averaged}."
    )


def _accounts(result: SavedResult) -> pd.DataFrame:
    tables = [x for x in (result.main_tables.depth, result.main_tables.accounts) if len(x)]
    return pd.concat(tables) if tables else result.main_tables.accounts


def _profile(result: SavedResult) -> pd.DataFrame:
    """The mean account at each site that has one for every pair, from shallow to deep."""
    accounts, blocks = _accounts(result), result.main_tables.depth.site.unique().tolist()
    if accounts.empty:
        return accounts
    by_site = accounts.groupby("site", sort=False)
    profile = by_site[["lost", "misalignment", *CAUSES]].agg(lambda x: x.mean(skipna=False))
    profile = profile[by_site.size() == by_site.size().max()]
    if not blocks:
        return profile
    # Only the blocks' own series, and the head's input after it, have a known order.
    stem = blocks[0].partition("#")[0].rstrip("0123456789")
    series = [x for x in profile.index if x in blocks or x.removeprefix(stem).isdecimal()]
    return profile.loc[[*natsorted(series), *([FEATURES] if FEATURES in profile.index else [])]]
