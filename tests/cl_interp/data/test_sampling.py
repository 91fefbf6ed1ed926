import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cl_interp.data.sampling import balanced_sample, held_out

ROWS = st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=60)


@given(ROWS, st.integers(4, 70), st.integers(0, 5))
def test_a_cap_is_exact_balanced_and_nested(rows, count, seed):
    labels, none = np.array(rows)[:, 0], np.zeros(len(rows), bool)
    chosen = balanced_sample(labels, count, seed, none)
    assert chosen.sum() == min(count, len(rows))
    taken, sizes = np.bincount(labels[chosen], minlength=4), np.bincount(labels, minlength=4)
    assert ((taken == sizes) | (taken >= taken.max() - 1)).all()
    assert balanced_sample(labels, count + 3, seed, none)[chosen].all()


@given(ROWS, st.integers(4, 70))
def test_replayed_rows_are_always_kept_and_never_held_out(rows, count):
    labels, replayed = np.array(rows)[:, 0], np.array(rows)[:, 1] == 1
    chosen = balanced_sample(labels, count, 0, replayed)
    assert chosen[replayed].all()
    assert set(labels[chosen]) == set(labels)
    test = held_out(labels, 0.3, 0, replayed)
    assert not test[replayed].any()
    assert set(labels[~test]) == set(labels)
