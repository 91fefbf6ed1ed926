from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import orthogonal_procrustes
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score, roc_auc_score

from cl_interp.features import account, geometry
from cl_interp.features.alignment import best_rotation
from cl_interp.features.blame import margin
from cl_interp.features.fates import Changes, changes, fates, thresholds
from cl_interp.features.recovery import area_under_curve, recovery
from cl_interp.features.stability import match, replicate

seeds = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))


@given(seeds, st.integers(1, 12), st.integers(1, 6))
def test_capacity_is_its_definition_and_sums_to_at_most_the_width(random, features, width):
    phi = torch.randn(features, width, generator=random)
    gram = phi @ phi.T
    torch.testing.assert_close(geometry.capacity(phi), gram.diag() ** 2 / gram.square().sum(1))
    assert geometry.capacity(phi).sum() <= width + 1e-4


@given(st.floats(0, 180))
def test_angles_are_exact_in_the_plane(degrees):
    turned = torch.tensor([[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]])
    assert geometry.drift_angle(torch.tensor([[3.0, 0]]).double(), turned) == pytest.approx(
        degrees, abs=1e-6
    )


def test_a_deleted_feature_has_no_strength_capacity_or_angle():
    gone = torch.zeros(1, 3)
    assert geometry.strength(gone) == geometry.capacity(gone) == 0
    assert geometry.drift_angle(torch.ones(1, 3), gone).isnan()


def test_the_hull_of_a_box_in_many_dimensions_has_its_volume():
    corners = torch.cartesian_prod(*(torch.tensor([0.0, side]) for side in (1, 2, 3)))
    axes = torch.linalg.qr(torch.randn(7, 3)).Q.T
    clouds = torch.stack([corners @ axes, corners * torch.tensor([1, 1, 0]) @ axes])
    assert geometry.hull_volume(clouds).tolist() == pytest.approx([6, 0], abs=1e-4)


@given(seeds)
def test_shapley_values_are_the_mean_over_all_orders(random):
    value = torch.rand(2, 2, 2, 2, 2, 3, generator=random, dtype=torch.float64)
    expected = torch.zeros(3, 5, dtype=torch.float64)
    for order in permutations(range(5)):
        state = [0] * 5
        for swap in order:
            was, state[swap] = value[tuple(state)], 1
            expected[:, swap] += (was - value[tuple(state)]) / 120
    torch.testing.assert_close(account.shapley(value), expected)


@given(seeds)
def test_causes_sum_to_the_loss_and_an_idle_swap_gets_exactly_zero(random):
    mixed = (torch.rand(2, 2, 1, 2, 2, 9, generator=random) < 0.5).expand(2, 2, 2, 2, 2, 9)
    after = torch.rand(9, generator=random) < 0.5
    shares = account.causes(mixed, after)
    torch.testing.assert_close(shares.sum(1), mixed[0, 0, 0, 0, 0].double() - after.double())
    assert not shares[:, account.CAUSES.index("shift")].any()


def test_the_bootstrap_interval_is_the_binomial_one():
    low, high = account.intervals((torch.arange(1000) < 300).double()[:, None])[:, 0].tolist()
    half = 1.96 * (0.3 * 0.7 / 1000) ** 0.5
    assert (low, high) == pytest.approx((0.3 - half, 0.3 + half), abs=0.004)


def test_the_margin_is_over_the_strongest_wrong_choice():
    logits = torch.tensor([[3.0, 1.0, 2.0, 9.0]])
    assert margin(logits, torch.tensor([0]), torch.tensor([0, 1, 2])) == 1


def test_each_fate_and_swapping_the_checkpoints_swaps_deleted_and_new():
    before, after = torch.eye(7)[:6].clone(), torch.eye(7)[:6].clone()
    after[1] *= 0.5
    before[5], after[5] = 0, after[2]
    after[3] = torch.eye(7)[6]
    after[4] = 0
    readouts = torch.eye(7)[:6].expand(2, 6, 7)
    named = fates(changes(torch.stack([before, after]), readouts))
    assert named == ["kept", "faded", "overlapped", "misaligned", "deleted", "new"]
    assert fates(changes(torch.stack([after, before]), readouts))[4:] == ["new", "deleted"]


def test_thresholds_are_two_standard_errors_of_the_halves_mean():
    torch.manual_seed(0)
    fit, other = (
        Changes(*(torch.randn(20_000) * sd for sd in (0.5, 9, 0.01, 1))) for _ in range(2)
    )
    least = thresholds(fit, other)
    assert (least.fading, least.misalignment, least.overlap) == pytest.approx(
        (1 / 2**0.5, 18 / 2**0.5, np.log(1.25)), rel=0.05
    )


@given(seeds)
def test_stability_is_the_best_pearson_correlation(random):
    ours, theirs = torch.rand(30, 3, generator=random), torch.rand(30, 4, generator=random)
    expected = np.corrcoef(ours.T, theirs.T)[:3, 3:].max(1).clip(0)
    np.testing.assert_allclose(match(ours, theirs).stability, expected, atol=1e-5)


@given(seeds)
def test_the_best_rotation_is_scipys(random):
    source, target = torch.randn(2, 20, 4, generator=random)
    expected = orthogonal_procrustes(source, target)[0]
    np.testing.assert_allclose(best_rotation(source, target), expected, atol=1e-3)


def test_recovery_agrees_with_scikit_learn():
    torch.manual_seed(0)
    h = torch.randn(3000, 5)
    z = (h[:, :2] + torch.randn(3000, 2) * torch.tensor([0.2, 2])).relu()
    predicted = LinearRegression().fit(h[:2000], z[:2000]).predict(h[2000:])
    found = recovery(h[:2000], z[:2000], h[2000:], z[2000:])
    np.testing.assert_allclose(
        found.recoverability,
        r2_score(z[2000:].numpy(), predicted, multioutput="raw_values"),
        atol=0.01,
    )
    tied = h[:, :2].round()
    np.testing.assert_allclose(
        area_under_curve(tied, z > 0), roc_auc_score(z > 0, tied, average=None), atol=1e-6
    )


def test_a_feature_that_only_resembles_each_half_is_not_stable():
    """A fit to the whole can lie between two halves that have nothing in common."""
    torch.manual_seed(0)
    shared, first, second = torch.randn(3, 5000, 1)
    whole = torch.cat([shared, first + second], 1)
    halves = torch.cat([first, shared], 1), torch.cat([shared, second], 1)
    assert match(whole, halves[0]).stability[1] > 0.69
    stability, partners = replicate(whole, *halves)
    assert stability.tolist() == pytest.approx([1, 0], abs=0.05)
    assert partners.tolist() == [[1, 0], [0, 1]]
