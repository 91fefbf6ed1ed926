import pytest
import torch

from toy_models import scenarios
from toy_models.reader import expected_loss


@pytest.fixture(scope="module")
def sweep():
    return scenarios.forgetting_map(seed=3)


def test_the_map_is_as_predicted(sweep):
    torch.testing.assert_close(sweep.predicted, sweep.measured, rtol=1e-4, atol=1e-12)


def test_both_best_cases_forget_nothing_and_all_others_do(sweep):
    best = (sweep.angles == 90) | (sweep.overlaps == 0)[:, None]
    assert sweep.measured[best].abs().max() < 1e-12
    assert sweep.measured[~best].min() > 1e-3


def test_at_a_fixed_demand_the_loss_peaks_at_parallel_and_opposite_probes(sweep):
    shared = sweep.measured[1:]
    assert sweep.angles[[0, -1]].tolist() == [0, 180]
    torch.testing.assert_close(shared[:, 0], shared[:, -1])
    assert (shared[:, 1:-1].amax(1) < 0.95 * shared[:, 0]).all()


def test_with_equal_targets_parallel_probes_forget_nothing():
    same = scenarios.forgetting_map(same_targets=True).measured
    assert same[:, 0].abs().max() < 1e-12
    # Every answer changes sign, so the error is twice the target.
    torch.testing.assert_close(same[-1, -1], torch.full_like(same[-1, -1], 4))


@pytest.mark.parametrize(
    ("name", "measure", "forgets"),
    [
        ("fading", "strength", True),
        ("overlap", "capacity", True),
        ("misalignment", "readout_angle", True),
        ("harmless overlap", "capacity", False),
    ],
)
def test_each_mechanism_changes_one_measure(name, measure, forgets):
    episode = scenarios.mechanism_episodes()[name]
    before, after = episode.watched(0), episode.watched(-1)
    assert abs(after.pop(measure) / before.pop(measure) - 1) > 0.3
    assert after == pytest.approx(before, rel=1e-3)
    assert episode.old_error[-1] > 0.3 if forgets else episode.old_error.max() < 1e-12


def test_the_animated_networks_learn_both_tasks():
    for episode in scenarios.case_episodes().values():
        assert episode.old_error[len(episode.path) // 2] < 1e-3
        assert expected_loss(episode.path[-1], episode.new, 1) < 1e-4
