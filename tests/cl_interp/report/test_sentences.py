import math

import pytest

from cl_interp.features.account import CAUSES
from cl_interp.report.sentences import headline, task_name
from cl_interp.result_files.standard_metrics import average_forgetting


def account(noise=0.02, **causes):
    values = dict.fromkeys(CAUSES, 0.0) | causes
    values["lost"] = sum(causes.values())
    values["misalignment"] = values["shift"] + values["readout"] + values["drift"]
    ends = {
        f"{x}_{end}": v + sign * noise
        for x, v in values.items()
        for end, sign in (("low", -1), ("high", 1))
    }
    return (
        {"task": 0, "accuracy_before": 0.89, "accuracy_after": 0.89 - values["lost"]}
        | values
        | ends
    )


@pytest.mark.parametrize(
    ("given", "said", "unsaid"),
    [
        (
            account(drift=0.3, shift=0.06, degradation=0.05),
            "Task 0 (cat and dog) fell from 89% to 48%. Misalignment costs 36 points (34 to 38): "
            "the network still holds what it needs, but no longer reads it, because of drift of "
            "the activations (30) and a shift of the mean activation (6). Degradation costs 5 "
            "points (3 to 7): no linear classifier gets it back from this layer.",
            "ompetition",
        ),
        (account(drift=0.4, readout=-0.3), "Misalignment costs 10 points", "drift"),
        (account(drift=0.3) | {"drift": math.nan}, "Misalignment costs 30 points", "because"),
        (account(competition=0.3, drift=-0.1), "eased, which gave back 10 points", "drift"),
        (
            account(degradation=0.2) | {"degradation_low": -0.01},
            "Degradation costs at most 22 points, and may cost none",
            "no linear classifier",
        ),
        (account(drift=0.01), "no forgetting beyond the noise", "drift"),
        (account(drift=-0.1), "rose from 89% to 99%", "drift"),
    ],
)
def test_the_headline_claims_what_the_intervals_allow(given, said, unsaid):
    text = headline(given, task_name(0, ["cat", "dog"]))
    assert said in text and unsaid not in text


def test_a_task_is_named_by_its_first_classes():
    assert task_name(1, list("abcdefghij")) == "Task 1 (a, b, c, d and 6 more)"
    assert task_name(0, ["7"]) == "Task 0 (class 7)"


def test_average_forgetting_is_from_each_tasks_best():
    assert average_forgetting(
        [[0.8, None, None], [0.9, 0.7, None], [0.5, 0.8, 1]]
    ) == pytest.approx(0.15)
