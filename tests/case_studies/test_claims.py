import math
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp

from case_studies.claims import Claim, Control, Interval, claims_table


def control(*values):
    return Control("planted", pd.Series(values, dtype=float))


def verdict(values, **bounds):
    low, high = bounds.get("above", -9), bounds.get("below", 9)
    inside, outside = control(*[(low + high) / 2] * 3), control(*[bounds.get("above", high)] * 3)
    claim = Claim(
        "", "", pd.Series(values, dtype=float), **bounds, positive=inside, negative=outside
    )
    return claim.verdict


@given(st.lists(st.integers(-50, 50), min_size=3, max_size=8, unique=True))
def test_a_verdict_is_a_t_test(values):
    test, ours = ttest_1samp(values, 0), Interval.of(pd.Series(values, dtype=float))
    assert (ours.low, ours.high) == pytest.approx(tuple(test.confidence_interval()))
    signs = ("holds", "does not hold") if test.statistic > 0 else ("does not hold", "holds")
    expected = signs if test.pvalue < 0.05 else ("inconclusive",) * 2
    assert (verdict(values, above=0), verdict(values, below=0)) == expected


def test_fewer_than_three_defined_seeds_decide_nothing():
    for values in ([], [5], [5, 5.01], [5, 5.01, math.nan], [5, 5.01, math.inf]):
        assert verdict(values, above=0) == verdict(values, below=0) == "inconclusive"


def test_two_bounds_and_ties():
    assert verdict([1, 1.01, 1.02], above=0.5, below=2) == "holds"
    assert verdict([3, 3.01, 3.02], above=0.5, below=2) == "does not hold"
    assert verdict([0, 0, 0], above=0) == "does not hold"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"positive": None}, "no controls"),
        ({"positive": control(-1, 0, 4)}, "did not find the planted"),
        ({"negative": control(1, 1.1, 1.2)}, "where there is none"),
        ({"negative": control(0, math.nan, math.nan)}, "undefined"),
        ({"unfair": "Too small."}, "Too small"),
    ],
)
def test_a_claim_whose_measure_fails_a_control_is_not_tested(changes, reason):
    controls = {"positive": control(3, 3.1, 3.2), "negative": control(-1, 0, 1)}
    claim = Claim("Up", "rise", pd.Series([5.0, 5.1, 5.2]), above=0, **controls)
    assert claim.verdict == "holds" and replace(claim, **changes).verdict == "not tested"
    assert reason in claims_table([replace(claim, **changes)]).test[0]


def test_the_table_shows_the_interval_the_bound_and_the_controls():
    controls = {"positive": control(3, 3, 3), "negative": control(0, 0, 0)}
    row = claims_table([Claim("Up", "rise", pd.Series([-1.0, 1, 3]), above=0, **controls)]).iloc[0]
    assert row.tolist()[:6] == ["Up", "inconclusive", "–", "rise > 0.", "1.0\xa0[−4.0,\xa06.0]", 3]
    assert row["positive control"].startswith("planted: 3.0")
