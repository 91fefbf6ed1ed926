from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.metrics import r2_score, roc_auc_score

from cl_interp.features import account, geometry
from cl_interp.features.coordinates import compare_coordinates
from cl_interp.features.fates import changes, fates
from cl_interp.features.recovery import ProbeFitter, area_under_curve, recovery
from cl_interp.features.regression import RidgeRegression, predict_earlier
from cl_interp.features.stability import match, stability
from cl_interp.metrics import margin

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


def test_each_cause_is_worked_out_by_hand():
    """Five images: lost to a new class, to degradation, to drift, to shift and readout together,
    and one that only the earlier checkpoint lost to another task."""
    overall = torch.tensor([[1.0, 1, 1, 1, 0], [0, 0, 0, 0, 1]])
    within = torch.tensor([[1.0, 1, 1, 1, 1], [1, 0, 0, 0, 1]])
    coalition_scores = torch.ones(2, 2, 2, 5)
    coalition_scores[..., 1] = coalition_scores[:, :, 1, 2] = coalition_scores[1, 1, :, 3] = 0
    found = account.decompose(
        account.Scores(
            overall, within, coalition_scores[0, 0, 0], coalition_scores[0, 0, 0], coalition_scores
        )
    )
    values = {name: 5 * x.value for name, x in found.estimates().items()}
    expected = {"lost": 3, "competition": 0, "misalignment": 2, "degradation": 1}
    assert values == pytest.approx(expected | {"shift": 0.5, "readout": 0.5, "drift": 1})


def test_the_bootstrap_interval_is_the_binomial_one():
    _, low, high = account.estimates({"x": (torch.arange(1000) < 300).double()})["x"]
    half = 1.96 * (0.3 * 0.7 / 1000) ** 0.5
    assert (low, high) == pytest.approx((0.3 - half, 0.3 + half), abs=0.004)


@pytest.mark.parametrize(("rows", "width"), [(400, 20), (60, 100)])
def test_ridge_predicts_as_well_as_scikit_learns(rows, width):
    torch.manual_seed(0)
    x = torch.randn(rows + 2000, width) * torch.logspace(0, -1.5, width) + 3
    y = x @ torch.randn(width, 8) + torch.randn(len(x), 8)
    fitted = RidgeRegression(x[:rows]).fit(y[:rows])
    theirs = RidgeCV(np.logspace(-3, 3, 13)).fit(x[:rows], y[:rows]).predict(x[rows:])
    error = (fitted.predict(x[rows:]) - y[rows:]).square().sum(1).mean().item()
    assert error == pytest.approx(np.square(theirs - y[rows:].numpy()).sum(1).mean(), rel=0.03)
    assert fitted.error == pytest.approx(error, rel=2.5 / rows**0.5)


def test_with_few_rows_a_small_change_is_predicted_as_small():
    torch.manual_seed(0)
    earlier = torch.randn(1050, 200)
    later = earlier + 0.1 * torch.randn(1050, 200)
    predict = predict_earlier(later[:50], earlier[:50])
    assert (predict(later[50:]) - earlier[50:]).square().mean() < 0.012


@given(seeds, st.floats(0.01, 100), st.booleans())
def test_the_scale_is_that_of_the_side_that_kept_its_shape(random, scale, frozen_head):
    h, g, other = torch.randn(3, 200, 30, generator=random)
    later = (h + other, g) if frozen_head else (h, g + other)
    found = compare_coordinates(
        torch.stack([h, scale * later[0]]), torch.stack([g, later[1] / scale])
    )
    assert found.related and found.scale == pytest.approx(scale, rel=1e-3)


def test_shuffled_units_are_seldom_taken_for_related_ones():
    torch.manual_seed(0)
    related = []
    for _ in range(200):
        h, g = (
            (torch.randn(100, 3) @ torch.randn(3, 64)).relu(),
            torch.randn(100, 1) * torch.randn(64),
        )
        order = torch.randperm(64)
        both = (torch.stack([x, x[:, order]]) for x in (h - h.mean(0), g))
        related.append(compare_coordinates(*both).related)
    assert np.mean(related) < 0.03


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


def test_a_feature_that_shortened_and_turned_has_faded_only_if_it_lost_information():
    before, after = torch.eye(4)[:2], torch.tensor([[0.4, 0, 0.5, 0], [0, 0.4, 0, 0.5]])
    change = changes(torch.stack([before, after]), before.expand(2, 2, 4), torch.tensor([1, 0.6]))
    assert fates(change) == ["misaligned", "faded"]


@given(seeds)
def test_stability_is_the_best_pearson_correlation(random):
    ours, theirs = torch.rand(30, 3, generator=random), torch.rand(30, 4, generator=random)
    expected = np.corrcoef(ours.T, theirs.T)[:3, 3:].max(1).clip(0)
    np.testing.assert_allclose(match(ours, theirs).stability, expected, atol=1e-5)


def test_recovery_is_a_linear_probes_where_that_is_best_and_better_on_a_sparse_latent():
    torch.manual_seed(0)
    h = torch.randn(6000, 5)
    z = torch.stack([h[:, 0] + torch.randn(6000), (h[:, 1] - 1.5).relu()], 1)
    predicted = LinearRegression().fit(h[:4000], z[:4000]).predict(h[4000:])
    linear = r2_score(z[4000:].numpy(), predicted, multioutput="raw_values")
    found = recovery(ProbeFitter(h[:4000])(z[:4000].to_sparse()), h[4000:], z[4000:]).recoverability
    assert found[0] == pytest.approx(linear[0], abs=0.01)
    assert linear[1] < 0.3 < 0.9 < found[1]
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
    assert stability(whole, *halves).tolist() == pytest.approx([1, 0], abs=0.05)
