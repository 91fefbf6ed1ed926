import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from cl_interp.analyses import collapse
from cl_interp.analyses.collapse import class_moments, neural_collapse
from cl_interp.analyses.moments import pooled
from tests.cl_interp.analyses.studies import blobs


def simplex(classes, width=9):
    torch.manual_seed(0)
    turn = torch.linalg.qr(torch.randn(width, classes, dtype=torch.float64)).Q
    return (torch.eye(classes).double() - 1 / classes) @ turn.T


def naive_nc1(h, y):
    h, y = h.double().numpy(), np.unique(y.numpy(), return_inverse=True)[1]
    means = np.stack([h[y == c].mean(0) for c in np.unique(y)])
    within, between = np.cov((h - means[y]).T, bias=True), np.cov(means.T, bias=True)
    return np.trace(within @ np.linalg.pinv(between, rtol=1e-10)) / len(means)


def test_an_exact_simplex_is_fully_collapsed_wherever_it_lies():
    means, y = simplex(5), torch.arange(5).repeat(3)
    moments = class_moments(3 * means[y] + 100, y)
    found = neural_collapse(moments, head=7 * means - 2)
    assert (found.nc1, found.nc2_norms, found.nc2_cosines) == approx((0, 0, 0), abs=1e-10)
    assert found.nc3 == approx(1)
    assert neural_collapse(moments, head=-means).nc3 == approx(-1)
    assert torch.equal(collapse.nearest_mean(3 * means[y] + 100, moments), y)
    assert collapse.effective_rank(collapse.mean_spectrum(moments.means)) == approx(4)


def test_a_cross_is_not_a_simplex():
    means = torch.tensor([[1.0, 0], [-1, 0], [0, 3], [0, -3]])
    found = neural_collapse(class_moments(means, torch.arange(4)))
    assert found.nc2_norms == approx(0.5)
    assert found.nc2_cosines == approx(math.sqrt(((2 / 3) ** 2 + 2 * (1 / 3) ** 2) / 3))


def test_nc1_and_snr_follow_their_formulas():
    h, y = blobs([0, 1, 2, 3], 30)
    assert neural_collapse(class_moments(h, y)).nc1 == approx(naive_nc1(h, y))
    a, b = h[y == 0].double(), h[y == 1].double()
    noise = a.var(0, correction=0).sum() + b.var(0, correction=0).sum()
    expected = float((a.mean(0) - b.mean(0)).square().sum() / noise)
    assert collapse.signal_to_noise(class_moments(h[y < 2], y[y < 2], 4)) == approx(expected)


@given(st.integers(1, 50), st.sampled_from([0.0, 1e6]))
def test_moments_do_not_depend_on_batches_or_on_a_large_mean(size, offset):
    h, y = blobs([0, 1, 3], 15)
    batches = zip((h.double() + offset).split(size), y.split(size), strict=True)
    streamed, whole = pooled(class_moments(*batch, 4) for batch in batches), class_moments(h, y)
    assert streamed.counts.tolist() == [15, 15, 0, 15]
    torch.testing.assert_close(streamed.scatter, whole.scatter, atol=1e-6, rtol=0)
    torch.testing.assert_close(streamed.spreads.sum(), whole.scatter.trace())


@pytest.mark.parametrize(
    ("classes", "per_class", "scale", "undefined"),
    [
        ([0, 1], 5, 1, {"nc2_norms", "nc2_cosines"}),
        ([0, 1, 2], 1, 1, {"nc1"}),
        ([0], 5, 1, {"nc1", "nc2_norms", "nc2_cosines", "nc3"}),
        ([0, 1, 2], 5, 0, {"nc1", "nc2_norms", "nc2_cosines", "nc3"}),
    ],
)
def test_degenerate_input_leaves_just_these_undefined(classes, per_class, scale, undefined):
    h, y = blobs(classes, per_class)
    found = neural_collapse(class_moments(scale * h + 0.1, y), head=h[: len(classes)])
    assert {name for name, value in vars(found).items() if math.isnan(value)} == undefined


def test_the_active_split_recovers_a_planted_mixture():
    current = torch.tensor([[2.0, 0, 0], [-2, 0, 0]]) + 5
    split = collapse.active_split(torch.tensor([[0.6, 0.8, 0], [0, 0, 3]]) + 5, current)
    assert split.mixture.tolist() == approx([0.3, 0], abs=1e-6)
    assert split.share.tolist() == approx([0.36, 0], abs=1e-6)
    assert split.outside.tolist() == approx([0.8, 3], abs=1e-6)
    assert collapse.active_split(current, current[:1]).share.isnan().all()


def test_the_tables_match_the_stored_activations(replayed):
    tables = collapse.analysis(decay=0.5).compute(replayed).tables
    h = torch.cat([replayed.activations(2, task, "train") for task in range(3)])
    y = torch.cat([replayed.rows(task, "train").targets for task in range(3)])
    rows = tables["measures"].query("checkpoint == 2 and task.isna()").set_index("images")
    assert rows["count"].to_dict() == {"all": 360, "replayed": 20, "unreplayed": 220, "control": 20}
    assert rows.nc1["all"] == approx(naive_nc1(h, y))
    buffer = [*range(10), *range(120, 130)]
    assert rows.nc1["replayed"] == approx(naive_nc1(h[buffer], y[buffer]))
    means = torch.stack([h[y == c].mean(0) for c in range(6)])
    agreed = torch.cdist(h, means).argmin(1) == replayed.head(2)(h).argmax(1)
    assert rows.nc4["all"] == approx(float(agreed.double().mean()))
    assert tables["ranks"].query("checkpoint == 2")["rank"].tolist() == [5, 3]
    first = tables["classes"].query("label == 0")
    assert first.status.tolist() == ["current", "old", "old"]
    assert first.decay.tolist()[1:] == [1, 0.5]
    assert first.share.iloc[0] == approx(1)
