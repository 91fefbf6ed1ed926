from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crosscoders import DataError, evaluate
from tests.crosscoders.planted import noise, random_coder


@given(batch=st.integers(1, 120))
def test_any_batching_gives_the_one_shot_value(batch):
    coder, x = random_coder(), noise(100, 2, 5, seed=1) * torch.tensor([[1.0], [30.0]]) + 7
    coder.bias[:3] = -1e6
    z = coder.encode(x)
    error = (x.double() - coder.decode(z)).square().sum((0, 2))
    result = evaluate(coder, iter(x.split(batch)))
    expected = error / (x.double() - x.double().mean(0)).square().sum((0, 2))
    torch.testing.assert_close(result.fvu, expected, rtol=1e-6, atol=0)
    assert result.l0 == pytest.approx(z.count_nonzero().item() / 100)
    assert (
        result.dead == pytest.approx((z.sum(0) == 0).float().mean().item()) and result.dead >= 0.25
    )


def test_predicting_a_large_mean_explains_nothing():
    coder, x = random_coder(), noise(500, 2, 5) + 1e4
    coder = replace(coder, directions=0 * coder.directions, offset=x.double().mean(0).float())
    assert evaluate(coder, x).fvu.tolist() == pytest.approx([1, 1], abs=1e-5)


@pytest.mark.parametrize("x", [[], torch.zeros(0, 2, 5), noise(3, 2, 4), noise(3, 2, 5) / 0])
def test_bad_activations_are_refused(x):
    with pytest.raises(DataError):
        evaluate(random_coder(), x)
