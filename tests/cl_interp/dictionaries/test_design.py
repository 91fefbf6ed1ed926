import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression

from cl_interp.dictionaries.components import component_crosscoder, skewed_rotation
from cl_interp.dictionaries.design import fit_crosscoders
from cl_interp.dictionaries.encoding import encode, regressor
from cl_interp.dictionaries.sample import Sample
from cl_interp.features.stability import match


def test_skewed_sources_are_unmixed():
    torch.manual_seed(0)
    sources = torch.empty(5000, 6).exponential_() - 1
    mixed = sources @ torch.linalg.qr(torch.randn(6, 6)).Q
    found = mixed @ skewed_rotation(mixed, torch.ones(6)).T
    assert match(sources, torch.cat([found, -found], 1)).stability.min() > 0.98


def samples(rows):
    """The whole, and its halves."""
    whole, *halves = (Sample(x, len(x) // 2) for x in (rows, *rows.chunk(2)))
    return whole, halves


def test_sparse_features_in_superposition_get_a_topk_crosscoder_that_finds_them():
    torch.manual_seed(0)
    true = (torch.rand(12_000, 48) < 0.06) * (0.5 + torch.rand(12_000, 48))
    rows = (true @ torch.randn(48, 24))[:, None].expand(-1, 2, -1)
    coders = [coder for coder, _ in fit_crosscoders(*samples(rows), seed=0, latents=None)]
    assert [coder.kind for coder in coders] == ["topk"] * 3
    assert (match(true, encode(coders[0], rows)).stability > 0.8).float().mean() >= 0.95


def test_dense_activations_get_components_that_are_stable_and_fire_on_under_half():
    torch.manual_seed(0)
    rows = (
        torch.randn(8000, 12)
        * torch.tensor([8.0, 5, 3, *[0.7] * 9])
        @ torch.linalg.qr(torch.randn(24, 12)).Q.T
    ).view(-1, 2, 12)
    fits = fit_crosscoders(*samples(rows), 0, None)
    _, ours, theirs, rival = (coder.encode(rows)[:, :features] for coder, features in fits)
    assert (
        (match(ours, theirs).stability > 0.95).sum()
        >= 6
        > (match(rival, theirs).stability > 0.95).sum()
    )
    assert (ours > 0).float().mean(0).max() < 0.5


def test_faint_components_are_background_unless_they_are_clearly_one_sided():
    torch.manual_seed(0)
    sources = torch.randn(12_000, 40) * 0.93 ** torch.arange(40)
    sources[:, -1] = (torch.rand(12_000) < 0.05) * 0.7
    rows = (sources @ torch.linalg.qr(torch.randn(48, 40)).Q.T).view(-1, 2, 24)
    coder, features = component_crosscoder(samples(rows)[1][0], damped=True)
    latents = coder.encode(rows)
    assert features == 2 * 17 < latents.shape[1]
    found = match(sources, latents[:, :features]).stability
    assert found[:10].min() > 0.6 > found[22:-1].max() and found[-1] > 0.8
    alone = latents * (torch.arange(latents.shape[1]) < features)
    whole, partial = ((rows - coder.decode(z)).var(0).sum() for z in (latents, alone))
    assert whole < 0.04 * rows.var(0).sum() and whole < partial / 3


@given(st.integers(0, 2**31), st.integers(3, 40))
def test_the_regressor_fits_as_least_squares_does_with_dead_and_repeated_latents(seed, rows):
    random = torch.Generator().manual_seed(seed)
    z, h = torch.randn(rows, 5, generator=random).relu(), torch.randn(rows, 3, generator=random)
    z, h = torch.cat([z, z[:, :1], 0 * z[:, :1]], 1), h - h.mean(0)
    directions, centred = regressor(z) @ h, z - z.mean(0)
    best = LinearRegression().fit(z.double().numpy(), h.double().numpy()).predict(z.numpy())
    assert (centred @ directions - h).norm() <= (torch.tensor(best) - h).norm() + 0.02 * h.norm()
    assert not directions[-1].any()


def test_the_leading_axes_of_wide_activations_are_the_exact_ones():
    torch.manual_seed(0)
    half = torch.randn(1500, 300) / torch.arange(1, 301) @ torch.linalg.qr(torch.randn(300, 300)).Q
    exact = torch.linalg.svdvals(half - half.mean(0)).square()
    found = Sample(torch.stack([half, 3 * half], 1), 750).variances
    torch.testing.assert_close(found[:64], exact[:64] / exact.sum(), rtol=0.01, atol=0)
