"""The paper's claims. Forgetting is a mean over old tasks at the last checkpoint."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from case_studies.claims import FAILS, OURS, Claim, Measure, controls, withdrawn
from case_studies.heads_collapse.experiments import WATCHED
from case_studies.sweep import Results

LAST = "checkpoint == checkpoint.max()"
COMPARABLE = "0 < checkpoint < checkpoint.max()"
"""The checkpoints that have both old and unseen classes."""


def claims(results: Results) -> list[Claim]:
    """In the class scenario unless another is named."""
    return [*_replay(results), *_geometry(results), *_signal(results), *_artefacts(results)]


def lda(results: Results, experiment: str, means: str, covariance: str) -> pd.Series:
    """The accuracy of LDA on one pairing of means and covariance, for each seed."""
    where = f"means == '{means}' and covariance == '{covariance}'"
    return results.by_seed(experiment, "lda", "100 * accuracy", where)


def _single(
    what: str, of: Callable[[str], pd.Series], positive: str, negative: str = "intact"
) -> Measure:
    return Measure(what + " ({})", of, controls(positive), controls(negative))


def _difference(what: str, of: Callable[[str], pd.Series], *positive: str) -> Measure:
    twice = controls("intact again", "intact")
    return Measure(what + ", {} − {}", lambda x, y: of(x) - of(y), controls(*positive), twice)


def _replay(results: Results) -> list[Claim]:
    def lost(experiment: str, kind: str) -> pd.Series:
        return results.by_seed(experiment, "forgetting", kind)

    def sooner(*buffers: str) -> pd.Series:
        def removed(kind: str) -> pd.Series:
            none, small, full = (lost(x, kind) for x in buffers)
            return 100 * (none - small) / (none - full)

        return removed("deep") - removed("shallow")

    share = Measure(
        "the share of a full buffer's effect that 5% has, deep − shallow (points)",
        sooner,
        controls("erased", "biased head", "intact"),
        controls("erased", "intact again", "intact"),
    )
    gap = partial(lost, kind="shallow - deep")
    outruns = _single("shallow − deep forgetting, in points", gap, "biased head")
    narrower = _difference("that gap in points", gap, "intact", "biased head")
    deep = partial(lost, kind="deep_controlled")
    lessens = _difference(
        "points that a probe loses beyond a frozen backbone's", deep, "intact", "erased"
    )
    return [
        share.claim(
            "A small buffer stops deep forgetting sooner than shallow",
            *(f"class, {n}%" for n in (0, 5, 100)),
            above=0,
            paper="a few per cent flatten deep forgetting",
        ),
        *(
            outruns.claim(
                f"The head forgets more than the features: {x} scenario", f"{x}, 5%", above=0
            )
            for x in ("class", "domain")
        ),
        narrower.claim(
            "That gap is smaller with a head for each task", "task, 5%", "class, 5%", below=0
        ),
        lessens.claim(
            "Pretraining lessens deep forgetting", "pretrained, 5%", "class, 5%", below=0
        ),
        withdrawn(
            "A pretrained network has almost no deep forgetting",
            "The claim is about ImageNet pretraining, and ours is far weaker.",
            "almost negligible",
        ),
    ]


def _geometry(results: Results) -> list[Claim]:
    at = results.by_seed

    def tightening(x: str) -> pd.Series:
        end, start = (
            at(x, "epochs", "nc1", f"task > 0 and epoch == {n}") for n in ("epoch.max()", 0)
        )
        return end / start

    def like_unseen(x: str) -> pd.Series:
        old, unseen = (
            at(x, "means", "100 * share", f"status == '{status}' and {COMPARABLE}")
            for status in ("old", "unseen")
        )
        return old - unseen

    def mixture(x: str) -> pd.Series:
        return at(x, "means", "mixture", f"status == 'old' and {LAST}")

    def left(x: str) -> pd.Series:
        end, start = (
            at(x, "means", "outside", f"task == 0 and {when}") for when in (LAST, "checkpoint == 1")
        )
        return end / start

    def rank(x: str) -> pd.Series:
        return at(x, "ranks", "effective_rank", "centring == 'global'")

    inside = "old means' length within the current means' span, over the current means' length"
    return [
        _single("NC1 at the end of a task over NC1 at its start", tightening, "collapsed").claim(
            "Classes collapse during each later task", WATCHED, below=1
        ),
        _difference("effective rank", rank, "shared axes", "intact").claim(
            "Separate heads lower the rank of the class means",
            "task, 100%",
            "class, 100%",
            below=0,
            paper="n(K−1) against nK−1",
        ),
        _single(
            "share of a mean in the current means' span, old − unseen, in points",
            like_unseen,
            "intact",
            "anchored",
        ).claim("Forgotten classes look like unseen ones", "class, 0%", above=-10, below=10),
        _single(inside, mixture, "intact", "anchored").claim(
            "Forgotten classes' means are orthogonal to the current ones", "class, 0%", below=0.25
        ),
        _difference("that ratio, our estimate of π", mixture, "anchored", "intact").claim(
            "Replay anchors old classes in the current means' span",
            "class, 10%",
            "class, 0%",
            above=0,
        ),
        _difference("what is left of the first task's means there", left, "erased", "intact").claim(
            "Weight decay erases what lies outside that span", "strong decay", "no decay", below=0
        ),
    ]


def _signal(results: Results) -> list[Claim]:
    """The paper's bound is asymptotic, so we test its corollary: weight decay takes an old task's
    signal-to-noise ratio to zero, unless some of its images are replayed."""

    def snr(experiment: str, when: str) -> pd.Series:
        rows = f"task == 0 and {when} and images == "
        fresh = results.by_seed(experiment, "measures", "snr", rows + "'unreplayed'")
        return (
            fresh if len(fresh) else results.by_seed(experiment, "measures", "snr", rows + "'all'")
        )

    def left(experiment: str) -> pd.Series:
        return snr(experiment, LAST) / snr(experiment, "checkpoint == 1")

    what = "the first task's SNR on unreplayed images, at the last checkpoint over the second"
    paper = "SNR is bounded below if π > 0"
    erased = _single(what, left, "erased").claim(
        "Without replay, the SNR goes on falling", "strong decay", below=0.5
    )
    vacuous = "It does not fall without replay either." if erased.verdict == FAILS else ""
    return [
        erased,
        _single(what, left, "intact", "erased").claim(
            "With replay, the SNR levels off",
            "strong decay, 10%",
            above=0.5,
            paper=paper,
            unfair=vacuous,
        ),
        _difference(
            "its log SNR at the last checkpoint", lambda x: np.log(snr(x, LAST)), "intact", "erased"
        ).claim(
            "Replay keeps the SNR higher", "strong decay, 10%", "strong decay", above=0, paper=paper
        ),
    ]


def _artefacts(results: Results) -> list[Claim]:
    def over_control(experiment: str, column: str) -> pd.Series:
        buffer, control = (
            results.by_seed(experiment, "buffer", column, f"images == '{x}'")
            for x in ("buffer", "control")
        )
        return buffer / control

    def repair(experiment: str, column: str) -> pd.Series:
        return results.by_seed(experiment, "repair", f"100 * ({column})")

    def covariance_gain(x: str) -> pd.Series:
        return lda(results, x, "population", "population") - lda(
            results, x, "population", "identity"
        )

    def lda_gain(x: str) -> pd.Series:
        return lda(results, x, "buffer", "buffer") - repair(x, "head")

    control = "buffer over as many unreplayed images"
    variance, inflation = (
        partial(over_control, column=x) for x in ("variance_along_means", "mean_inflation")
    )
    return [
        _single(
            f"variance within classes along the class means, {control}", variance, "collapsed"
        ).claim("A buffer's classes have collapsed", WATCHED, below=1),
        _single(f"mean inflation, {control}", inflation, "collapsed").claim(
            "A buffer's class means are inflated", WATCHED, above=1
        ),
        _single(
            "points gained with the population's covariance over the identity",
            covariance_gain,
            "skewed noise",
        ).claim("LDA needs the true covariance", WATCHED, above=0),
        _single("accuracy, LDA − head, in points", lda_gain, "intact", "biased head").claim(
            "LDA on the buffer is worse than the network's head", WATCHED, below=0
        ),
        _single(
            "accuracy, repaired − head, in points",
            partial(repair, column="repaired - head"),
            "biased head",
        ).claim("Head repair helps", WATCHED, above=0, paper=OURS),
    ]
