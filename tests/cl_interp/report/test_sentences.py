import math

import pytest

from cl_interp.features.account import CAUSES
from cl_interp.report.sentences import headline
from cl_interp.report.summary import average_forgetting


def account(noise=0.02, aligned=0.5, growth=1, **causes):
    values = dict.fromkeys(CAUSES, 0.0) | causes
    values |= {
        "lost": sum(causes.values()),
        "features": values["rotation"] + values["fading"],
        "rotation_over_fading": values["rotation"] - values["fading"],
    }
    ends = {
        f"{x}_{end}": v + sign * noise
        for x, v in values.items()
        for end, sign in (("low", -1), ("high", 1))
    }
    scores = {
        "accuracy_before": 0.89,
        "accuracy_after": 0.89 - values["lost"],
        "accuracy_aligned": aligned,
    }
    return {"task": 0, "growth": growth, "accuracy_batchnorm": math.nan} | values | ends | scores


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (
            account(rotation=0.35, shift=0.06),
            "Task 0 fell from 89% to 48%; 35 of those points (33 to 37) are features turning away "
            "from their readout.",
        ),
        (
            account(rotation=0.2, fading=0.19),
            "39 of those points (37 to 41) are features fading or turning (the two cannot",
        ),
        (account(rotation=0.35, aligned=0.85), "the layer largely turned as a whole"),
        (account(fading=0.3, growth=3), "changing in strength, though most grew"),
        (account(rotation=0.01), "no forgetting beyond the noise"),
        (account(fading=-0.1), "rose from 89% to 99%"),
        (account(shift=0.015, readout=0.015), "no single cause stands out"),
    ],
)
def test_the_headline_claims_what_the_intervals_allow(given, said):
    assert said in headline(given)


def test_average_forgetting_is_from_each_tasks_best():
    assert average_forgetting(
        [[0.8, None, None], [0.9, 0.7, None], [0.5, 0.8, 1]]
    ) == pytest.approx(0.15)
