import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid

import cl_interp
from cl_interp.analyses import probes
from cl_interp.analyses.moments import class_moments
from cl_interp.analyses.probes import discriminant, fit_probe
from cl_interp.analyses.samples import control, per_class
from tests.cl_interp.analyses.studies import blobs, drifting


def reference(h, y, c=100.0):
    model = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-8, max_iter=200)
    return model.fit(h.double().numpy(), y.numpy())


@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2, 3, 4]])
@pytest.mark.parametrize("c", [0.01, 100.0])
def test_probabilities_match_scikit_learn(classes, c):
    h, y = blobs(classes, 80, spread=0.4)
    h = h * torch.logspace(-1, 1, h.shape[1]) + 20
    expected = reference(h, y, c).predict_proba(h.numpy())
    assert np.abs(fit_probe(h, y, c=c)(h).softmax(1).numpy() - expected).max() < 0.01


def test_a_probe_on_fewer_images_than_dimensions_matches_scikit_learn():
    random = torch.Generator().manual_seed(0)
    h, y = torch.randn(230, 80, generator=random) + 3, torch.arange(30) % 3
    expected = reference(h[:30], y, c=1.0).predict_proba(h.numpy())
    assert np.abs(fit_probe(h[:30], y, c=1.0)(h).softmax(1).numpy() - expected).max() < 0.01


def test_accuracy_on_separable_digits_with_dead_pixels_matches_scikit_learn():
    h, y = (torch.tensor(x) for x in load_digits(return_X_y=True))
    h = h.float() / 16
    found = (fit_probe(h[:900], y[:900])(h[900:]).argmax(1) == y[900:]).double().mean()
    assert found == approx(
        reference(h[:900], y[:900]).score(h[900:].numpy(), y[900:].numpy()), abs=0.005
    )


@given(st.integers(1, 4), st.integers(1, 6), st.sampled_from([0, 1e-4, 1, 1e4]))
def test_a_probe_is_finite_and_never_picks_an_absent_class(classes, count, scale):
    h, y = blobs([1, 2, 4, 5][:classes], count, spread=3)
    logits = fit_probe(scale * h, y, outputs=8)(scale * h)
    assert logits.isfinite().all()
    assert torch.equal(logits.argmax(1), y) if scale >= 1 else torch.isin(logits.argmax(1), y).all()


def test_a_probe_refuses_nothing_to_fit_and_nan():
    for h in (torch.zeros(0, 3), torch.full((2, 3), torch.nan)):
        with pytest.raises(cl_interp.InputError, match="at least one image"):
            fit_probe(h, torch.arange(len(h)))


@pytest.mark.parametrize("singular", [False, True])
def test_the_discriminant_matches_scikit_learn(singular):
    h, y = blobs([0, 1, 2], 50, spread=0.4)
    h = h @ torch.randn(12, 12, generator=torch.Generator().manual_seed(1))
    moments = class_moments(wide := torch.cat([h, h[:, :2], 0 * h], 1) if singular else h, y)
    found = discriminant(moments, moments.covariance)(wide.double()).softmax(1)
    lda = LinearDiscriminantAnalysis(solver="lsqr").fit(h.double(), y)
    assert np.abs(found.numpy() - lda.predict_proba(h.double())).max() < 1e-6
    nearest = discriminant(class_moments(h, y))(h).argmax(1)
    assert nearest.tolist() == NearestCentroid().fit(h, y).predict(h).tolist()


def test_mean_inflation_recovers_a_planted_factor():
    h, y = blobs([0, 1, 2], 10)
    inflated = class_moments(h.mean(0) + 1.5 * (h - h.mean(0)), y)
    assert probes.mean_inflation(inflated, class_moments(h, y)) == approx(1.5)


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1), st.integers(0, 4))
def test_a_draw_per_class_fills_its_quota_from_the_rows_allowed(rows, quota):
    y, among = map(torch.tensor, zip(*rows, strict=True))
    chosen = per_class(y, quota, among, seed=0)
    assert not (chosen & ~among).any()
    assert torch.equal(
        y[chosen].bincount(minlength=4), y[among].bincount(minlength=4).clamp(max=quota)
    )


def test_the_control_avoids_rows_that_only_an_earlier_task_replayed(tmp_path):
    context = cl_interp.record(drifting(replay=[[], list(range(110)), [0, 1, 2]]), tmp_path)
    rows = control(context, 2, 0).nonzero()[:, 0]
    assert rows.min() >= 110
    assert sorted(context.rows(0, "train").targets[rows].tolist()) == [0, 0, 1]


@pytest.mark.parametrize("scenario", ["task", "class", "domain"])
def test_the_probe_matrix_matches_scikit_learn(scenario, tmp_path):
    context = cl_interp.record(drifting(scenario), tmp_path)
    summary = probes.ANALYSIS.compute(context).summary
    assert "repair" not in summary
    assert summary["probe_accuracy"][0][1:] == [None, None]
    for i, j in [(0, 0), (1, 0), (2, 0), (2, 1), (2, 2)]:
        among = [j] if scenario == "task" else range(i + 1)
        h = torch.cat([context.activations(i, task, "train") for task in among])
        y = torch.cat([context.rows(task, "train").targets for task in among])
        test = context.activations(i, j, "test"), context.rows(j, "test").targets
        spread = (h - h.median(0).values).square().mean(1).median().sqrt()
        h, test = h / spread, (test[0] / spread, test[1])
        assert summary["probe_accuracy"][i][j] == approx(
            reference(h, y).score(*map(np.asarray, test)), abs=0.005
        )


@pytest.mark.parametrize("size", [255, 1e4])
@pytest.mark.parametrize("seed", range(4))
def test_one_huge_row_does_not_stop_a_probe(size, seed):
    torch.manual_seed(seed)
    y = torch.arange(240) % 2
    h = ((torch.randn(240, 3) + 3 * y[:, None]) @ torch.randn(3, 32)).relu()
    spoiled = h.clone()
    spoiled[5] *= size
    assert (fit_probe(spoiled, y)(h).argmax(1) == y).double().mean() > 0.95


def test_the_buffer_is_measured_beside_its_control(replayed):
    tables = probes.ANALYSIS.compute(replayed).tables
    rows = tables["buffer"].set_index("images")
    assert rows["count"].to_dict() == {"population": 240, "buffer": 20, "control": 20}
    assert rows.mean_inflation["population"] == approx(1)
    assert set(tables["accuracy"].site) == {"0", "features"}
    assert len(tables["lda"].dropna()) == 12


def test_two_images_a_class_give_a_covariance_of_rank_one_for_each(tmp_path):
    context = cl_interp.record(drifting(replay=[0, 1, 2, 3, 120, 121, 122, 123]), tmp_path)
    assert probes.ANALYSIS.compute(context).tables["buffer"]["rank"].tolist() == [16, 4, 4]


def test_too_little_memory_means_a_sample_and_the_report_says_so(replayed):
    analysis = probes.analysis(memory=18_000)
    findings = analysis.compute(replayed)
    assert set(findings.tables["accuracy"].fitted_on) == {30}
    assert any("25% of the training" in str(block) for block in analysis.draw(findings).blocks)
