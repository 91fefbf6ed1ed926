import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp

from case_studies.claims import Claim, Interval, claims_table


def verdict(values, **bounds):
    return Claim("", "", pd.Series(values, dtype=float), **bounds).verdict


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


def test_the_table_shows_the_interval_and_the_bound():
    row = claims_table([Claim("Up", "rise", pd.Series([-1.0, 1, 3]), above=0)]).iloc[0]
    assert row.tolist() == ["Up", "inconclusive", "–", "rise > 0", "1.0\xa0[−4.0,\xa06.0]", 3]
