import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crosscoders import Config, DataError, evaluate, least_squares, refit, train
from tests.crosscoders.planted import noise, planted


@given(batch=st.integers(1, 70), shape=st.sampled_from([(), (3,), (2, 3), (2, 1, 4)]))
def test_any_batching_gives_the_one_shot_solution(batch, shape):
    z, y = noise(60, 6).double() + 100, noise(60, *shape, seed=1).double() + 1e4
    directions, offset = least_squares(zip(z.split(batch), y.split(batch), strict=True))
    design = torch.nn.functional.pad(z, (0, 1), value=1)
    expected = torch.linalg.lstsq(design, y.reshape(60, -1)).solution.view(7, *shape)
    torch.testing.assert_close(directions, expected[:6])
    torch.testing.assert_close(offset, expected[6])


def test_dead_and_constant_latents_get_zero_and_copies_share():
    z = noise(200, 1).relu()
    latents = torch.cat([z, z, 0 * z, 0 * z + 0.3], 1)
    directions, offset = least_squares([(latents, z * torch.tensor([2.0, -4.0]) + 1)])
    torch.testing.assert_close(directions[:2], torch.tensor([[1.0, -2.0], [1.0, -2.0]]))
    torch.testing.assert_close(offset, torch.ones(2))
    assert not directions[2:].any()


def test_more_latents_than_rows_are_fitted_exactly():
    z, y = noise(10, 40), noise(10, 3, seed=1)
    directions, offset = least_squares([(z, y)])
    torch.testing.assert_close(z @ directions + offset, y)


@pytest.mark.parametrize(
    "batches, message",
    [
        ([], "no rows"),
        ([(noise(4, 2), noise(5, 2))], "Each batch"),
        ([(noise(4, 2), noise(4, 2)), (noise(4, 3), noise(4, 2))], "Each batch"),
        ([(noise(4, 2), noise(4, 2) / 0)], "NaN"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    with pytest.raises(DataError, match=message):
        least_squares(batches)


def test_refit_removes_shrinkage():
    x, _ = planted()
    coder = train(x, Config(kind="relu", latents=48, l1=0.2, steps=300))

    def slope(coder):
        y, target = coder.decode(coder.encode(x)), x - x.mean(0)
        return (target * (y - y.mean(0))).sum() / (y - y.mean(0)).square().sum()

    refitted = refit(coder, x.split(999))
    assert slope(coder) > 1.1 and slope(refitted) == pytest.approx(1, abs=1e-3)
    assert (evaluate(refitted, x).fvu < evaluate(coder, x).fvu).all()


@pytest.mark.parametrize("kind", ["topk", "relu"])
def test_equal_checkpoints_get_equal_directions(kind):
    x = planted(width=13)[0][:, :1].repeat(1, 3, 1)
    coder = train(x, Config(kind=kind, latents=48, k=3, steps=100))
    torch.testing.assert_close(coder.directions[:, 0], coder.directions[:, 2], atol=2e-3, rtol=0)
    first, *others = refit(coder, x).directions.unbind(1)
    assert all(torch.equal(first, other) for other in others)


def test_a_checkpoint_that_lost_everything_gets_zero_directions():
    x, _ = planted()
    x[:, 1] = 0.1
    coder = train(x, Config(latents=48, k=3, steps=50))
    assert not coder.directions[:, 1].any() and not refit(coder, x).directions[:, 1].any()
    assert evaluate(coder, x).fvu[1] == 0
