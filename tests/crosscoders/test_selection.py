import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crosscoders.selection import top_positive
from tests.crosscoders.planted import noise


def check(x, k):
    positions = torch.from_numpy(top_positive(x, k))
    assert (positions.diff() > 0).all() and (x.flatten()[positions] > 0).all()
    kept = torch.zeros_like(x).flatten().index_copy_(0, positions, x.flatten()[positions])
    expected = torch.nn.functional.pad(x.topk(k).values.relu(), (0, x.shape[1] - k))
    assert torch.equal(kept.view_as(x).sort(descending=True).values, expected)


@given(
    columns=st.integers(1, 70) | st.sampled_from([256, 1000, 1536, 4098]),
    k=st.integers(1, 40),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    shift=st.sampled_from([0, -2.5, -10, 3]),
    ties=st.booleans(),
)
def test_selects_what_torch_topk_does(columns, k, dtype, shift, ties):
    x = noise(7, columns) + shift
    check((x.round() if ties else x).to(dtype), min(k, columns))


@pytest.mark.parametrize("columns", [2**16, 2**16 + 16])
def test_places_beyond_sixteen_bits(columns):
    x = noise(2, columns).bfloat16()
    x[:, -1] = 9
    check(x, 50)
