import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

import crosscoders
from crosscoders import Config, ConfigError, Crosscoder, DataError, correlations, pool
from crosscoders.pooling import denoising


def sparse_world(rows=4000, features=40, width=16):
    """More features than dimensions, about two on a row, at two checkpoints."""
    random = torch.Generator().manual_seed(0)
    values = 0.5 + torch.rand(rows, features, generator=random)
    truth = values * (torch.rand(rows, features, generator=random) < 2 / features)
    directions = torch.randn(features, 2, width, generator=random)
    return truth, directions, torch.tensordot(truth, directions, 1) + 3


@pytest.fixture(scope="module")
def pooled():
    return pool(sparse_world()[2])


def test_planted_features_are_found_once_each(pooled):
    truth, directions, x = sparse_world()
    best, partner = correlations(truth, pooled.encode(x)).max(1)
    assert best.min() > 0.95 and len(pooled.bias) <= 44
    cosines = torch.cosine_similarity(pooled.directions[partner].flatten(1), directions.flatten(1))
    assert cosines.min() > 0.95


def test_the_result_saves_and_loads_like_any_crosscoder(pooled, tmp_path):
    x = sparse_world()[2]
    pooled.save_pretrained(tmp_path)
    assert torch.equal(Crosscoder.from_pretrained(tmp_path).encode(x), pooled.encode(x))
    assert crosscoders.evaluate(pooled, x).fvu.max() < 0.05


def test_batches_other_units_and_a_few_huge_rows_give_the_same_features():
    truth, _, x = sparse_world()
    spoiled = x * torch.tensor([1e-3, 50.0])[:, None]
    spoiled[::100] *= 50
    coder, usual = pool(list(spoiled.split(700))), torch.arange(len(x)) % 100 > 0
    assert correlations(truth[usual], coder.encode(spoiled[usual])).amax(1).min() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_gaussian_rows_have_no_features_however_unequal_their_axes(seed):
    x = torch.randn(3000, 2, 24, generator=torch.Generator().manual_seed(seed))
    assert pool(x * torch.logspace(1, -1, 24), Config(seed=seed)) is None


def test_too_few_or_constant_rows_have_no_features():
    assert pool(torch.randn(5, 2, 4)) is None and pool(torch.ones(500, 2, 4)) is None


@pytest.mark.parametrize(
    ("given", "options", "error"),
    [
        (iter([torch.randn(50, 2, 4)]), {}, DataError),
        ([], {}, DataError),
        (torch.randn(50, 4), {}, DataError),
        (torch.full((50, 2, 4), torch.nan), {}, DataError),
        (torch.randn(50, 2, 4), {"fits": 0}, ConfigError),
    ],
)
def test_bad_input_is_refused(given, options, error):
    with pytest.raises(error):
        pool(given, **options)


def test_correlations_are_numpys_dense_or_sparse():
    truth = sparse_world(300, 6)[0]
    truth[:, 5] = 0
    expected = np.corrcoef(truth[:, :5].T)
    for x in (truth, truth.to_sparse()):
        found = correlations(x, x)
        np.testing.assert_allclose(found[:5, :5], expected, atol=1e-5)
        assert not found[5].any() and not found[:, 5].any()


def test_neighbours_are_scikit_learns_within_each_part(monkeypatch):
    monkeypatch.setattr(denoising, "CANDIDATES", 100)
    monkeypatch.setattr(denoising, "fastest_dtype", lambda _: torch.float32)
    rows = torch.randn(200, 5, generator=torch.Generator().manual_seed(0))
    search = NearestNeighbors(n_neighbors=4, metric="cosine").fit(rows[1::2])
    expected = 1 + 2 * search.kneighbors(rows[1::2], return_distance=False)
    np.testing.assert_array_equal(denoising.nearest_neighbours(rows, 4)[1::2], expected)
