"""The paper's claims. Forgetting is a mean over old tasks at the last checkpoint."""

from functools import partial

import pandas as pd

from case_studies.claims import OURS, Claim
from case_studies.heads_collapse.experiments import WATCHED
from case_studies.sweep import Results

LAST = "checkpoint == checkpoint.max()"
COMPARABLE = "0 < checkpoint < checkpoint.max()"
"""The checkpoints that have both old and unseen classes."""


def claims(results: Results) -> list[Claim]:
    """In the class scenario unless another is named."""
    return [*_replay(results), *_geometry(results), *_artefacts(results)]


def lda(results: Results, experiment: str, means: str, covariance: str) -> pd.Series:
    """The accuracy of LDA on one pairing of means and covariance, for each seed."""
    where = f"means == '{means}' and covariance == '{covariance}'"
    return results.by_seed(experiment, "lda", "100 * accuracy", where)


def _replay(results: Results) -> list[Claim]:
    def lost(experiment: str, kind: str) -> pd.Series:
        return results.by_seed(experiment, "forgetting", kind)

    def removed(kind: str) -> pd.Series:
        none, small, full = (lost(f"class, {n}%", kind) for n in (0, 5, 100))
        return 100 * (none - small) / (none - full)

    gap = partial(lost, kind="shallow - deep")
    return [
        Claim(
            "A small buffer stops deep forgetting sooner than shallow",
            "the share of a full buffer's effect that 5% has, deep − shallow (points)",
            removed("deep") - removed("shallow"),
            above=0,
            paper="a few per cent flatten deep forgetting",
        ),
        *(
            Claim(
                f"The head forgets more than the features: {scenario} scenario",
                "shallow − deep forgetting at 5% (points)",
                gap(f"{scenario}, 5%"),
                above=0,
            )
            for scenario in ("class", "domain")
        ),
        Claim(
            "That gap is smaller with a head for each task",
            "the gap at 5%, task − class scenario (points)",
            gap("task, 5%") - gap("class, 5%"),
            below=0,
        ),
        Claim(
            "Pretraining lessens deep forgetting",
            "deep forgetting at 5%, pretrained − not (points)",
            lost("pretrained, 5%", "deep") - lost("class, 5%", "deep"),
            below=0,
        ),
        Claim(
            "A pretrained network has almost no deep forgetting",
            "deep forgetting at 5% (points)",
            lost("pretrained, 5%", "deep"),
            below=5,
            paper="almost negligible",
        ),
    ]


def _geometry(results: Results) -> list[Claim]:
    at = results.by_seed

    def share(status: str) -> pd.Series:
        return at("class, 0%", "means", "100 * share", f"status == '{status}' and {COMPARABLE}")

    def mixture(experiment: str) -> pd.Series:
        return at(experiment, "means", "mixture", f"status == 'old' and {LAST}")

    def left(experiment: str) -> pd.Series:
        end, start = (
            at(experiment, "means", "outside", f"task == 0 and {x}")
            for x in (LAST, "checkpoint == 1")
        )
        return end / start

    def rank(experiment: str) -> pd.Series:
        return at(experiment, "ranks", "effective_rank", "centring == 'global'")

    return [
        Claim(
            "Classes collapse during each later task",
            "NC1 at the end of a task over NC1 at its start",
            at(WATCHED, "epochs", "nc1", "task > 0 and epoch == epoch.max()")
            / at(WATCHED, "epochs", "nc1", "task > 0 and epoch == 0"),
            below=1,
        ),
        Claim(
            "Separate heads lower the rank of the class means",
            "effective rank at 100%, task − class scenario",
            rank("task, 100%") - rank("class, 100%"),
            below=0,
            paper="n(K−1) against nK−1",
        ),
        Claim(
            "Forgotten classes look like unseen ones",
            "share of a mean in the current means' span, old − unseen (points)",
            share("old") - share("unseen"),
            above=-10,
            below=10,
        ),
        Claim(
            "Forgotten classes' means are orthogonal to the current ones",
            "that share, for old classes (%)",
            share("old"),
            below=25,
        ),
        Claim(
            "Replay anchors old classes in the current means' span",
            "mixture weight π, 10% − 0%",
            mixture("class, 10%") - mixture("class, 0%"),
            above=0,
        ),
        Claim(
            "Weight decay erases what lies outside that span",
            "what is left of the first task's means there, strong − no decay",
            left("strong decay") - left("no decay"),
            below=0,
        ),
    ]


def _artefacts(results: Results) -> list[Claim]:
    def excess(column: str) -> pd.Series:
        buffer, control = (
            results.by_seed(WATCHED, "buffer", column, f"images == '{x}'")
            for x in ("buffer", "control")
        )
        return buffer - control

    def repair(buffer: int, column: str) -> pd.Series:
        return results.by_seed(f"class, {buffer}%", "repair", f"100 * {column}")

    score = partial(lda, results, WATCHED)
    control = "at 5%, buffer − as many unreplayed images"
    return [
        Claim(
            "A buffer's covariance has lost rank",
            f"effective rank {control}",
            excess("effective_rank"),
            below=0,
        ),
        Claim(
            "A buffer's class means are inflated",
            f"mean inflation {control}",
            excess("mean_inflation"),
            above=0,
        ),
        Claim(
            "LDA needs the true covariance",
            "accuracy with the population's covariance − with the identity (points)",
            score("population", "population") - score("population", "identity"),
            above=0,
        ),
        Claim(
            "LDA on the buffer is worse than the network's head",
            "accuracy, LDA − head (points)",
            score("buffer", "buffer") - repair(5, "head"),
            below=0,
        ),
        Claim(
            "Head repair helps",
            "accuracy at 5%, repaired − head (points)",
            repair(5, "repaired") - repair(5, "head"),
            above=0,
            paper=OURS,
        ),
        Claim(
            "Head repair is worth a tenfold buffer",
            "accuracy, repaired at 1% − head at 10% (points)",
            repair(1, "repaired") - repair(10, "head"),
            above=0,
            paper=OURS,
        ),
    ]
