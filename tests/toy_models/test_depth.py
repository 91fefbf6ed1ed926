import pandas as pd
import pytest
from scipy import stats

from toy_models import depth
from toy_models.reports.depth import intervals


@pytest.mark.parametrize("relu", [False, True])
def test_disjoint_features_forget_nothing_at_depth_one_and_do_deeper(relu):
    runs = {d: depth.disjoint_tasks(d, relu=relu, seeds=12) for d in (1, 2, 6)}
    assert runs[1].forgetting.abs().max() == 0
    assert runs[1].readout_angle.abs().max() == 0
    assert 0.02 < runs[2].forgetting.mean() < runs[6].forgetting.mean() / 3
    for table in runs.values():
        assert table.new_error.tolist() == pytest.approx([depth.MATCHED] * 12, rel=0.02)


def test_a_linear_residual_network_forgets_as_a_plain_one_unless_it_is_scaled():
    plain, residual, scaled = (depth.disjoint_tasks(4, w).forgetting.mean() for w in depth.WIRINGS)
    assert residual == pytest.approx(plain, rel=0.3)
    assert scaled < plain / 2


def test_intervals_are_students():
    values = [0.1, 0.5, 0.2, 0.9]
    design = {"activation": "linear", "wiring": "plain", "depth": 2}
    runs = pd.DataFrame({"forgetting": values, "capacity": 0.0, "readout_angle": 0.0} | design)
    row = intervals(runs).iloc[0]
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert row.forgetting + row.forgetting_margin == pytest.approx(interval.high)
