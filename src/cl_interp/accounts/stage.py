"""Drawing up every pair's account, and keeping it in the store."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pydantic import TypeAdapter

from cl_interp.accounts.account import account_of
from cl_interp.accounts.batchnorm import reestimated_score
from cl_interp.accounts.competition import RefittedCompetition, RefittedHeads
from cl_interp.accounts.pair import Pair, PairId
from cl_interp.accounts.prompts import PromptAccount, prompt_account
from cl_interp.devices import Team
from cl_interp.features.account import Account
from cl_interp.keys import code_key, key_of
from cl_interp.progress import progress
from cl_interp.store.shards import Shard


@dataclass(frozen=True)
class MeanScores:
    """One checkpoint's mean score on the old task's test images."""

    overall: float
    """Among all the classes that it chooses from."""
    within: float
    """Among the task's own classes."""


@dataclass(frozen=True)
class PairAccount:
    """An account, with the figures that a reader needs beside it."""

    account: Account
    before: MeanScores
    after: MeanScores
    scale: float
    """The growth of the activations that was divided out."""
    refitted: RefittedCompetition | None
    """None if no other task's classes compete."""
    related: bool
    """Whether the units that the two checkpoints share still correspond."""
    unchanged_units: int
    """How many of the leading units are as they were: all of a frozen branch's."""
    batchnorm: float = math.nan
    """The later checkpoint's score with BatchNorm's statistics estimated anew."""
    prompts: PromptAccount | None = None


_STORED = TypeAdapter(PairAccount)


def measure_accounts(pairs: Sequence[Pair], team: Team) -> dict[PairId, PairAccount]:
    """The account of each pair whose site no skip connection bypasses."""
    pairs = [pair for pair in pairs if pair.site.info.cuts]
    if not pairs:
        return {}
    shards, heads = pairs[0].store.shards, RefittedHeads(pairs[0].store, pairs[0].metric)
    code = code_key(__name__)
    keys = {pair.id: key_of(pair.key, heads.key, code) for pair in pairs}
    for pair in progress(team.share(pairs), "Drawing up accounts", "pairs"):
        shards.cached(keys[pair.id], partial(_measure, pair, heads))
        reestimated_score(pair)
        prompt_account(pair)
    team.wait()
    return {
        pair.id: replace(
            _STORED.validate_python(found),
            batchnorm=reestimated_score(pair),
            prompts=prompt_account(pair),
        )
        for pair in pairs
        if (found := shards.read(keys[pair.id]).meta)
    }


def _measure(pair: Pair, heads: RefittedHeads) -> Shard:
    pair = replace(pair)  # A fresh one, whose readouts do not keep models in memory afterwards.
    if not pair.readouts:
        return Shard()
    account, scores = account_of(pair)
    before, after = (
        MeanScores(*[pair.text.mean(s)] * 2)
        if pair.text
        else MeanScores(float(overall.mean()), float(within.mean()))
        for s, overall, within in zip(pair.ends, scores.overall, scores.within, strict=True)
    )
    competes = len(pair.choices(pair.after)) > len(pair.own)
    refitted = heads.competition(*pair.ends) if competes else None
    units = pair.coordinates[pair.after]
    found = PairAccount(
        account, before, after, units.scale, refitted, units.related, pair.unchanged_units
    )
    return Shard(meta=_STORED.dump_python(found))
