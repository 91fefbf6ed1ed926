import copy

import pytest
import torch
from torch import nn

import cl_interp
from cl_interp import InputError
from cl_interp.analyses.collapse import class_moments, neural_collapse
from cl_interp.features import regression
from tests.cl_interp import planted
from tests.cl_interp.methods.runs import TASKS, matrix, run
from tests.cl_interp.methods.stand_ins import Widening


def widening(old_branch=None):
    """The second checkpoint adds a random branch, which the new classes also read."""
    torch.manual_seed(0)
    net, first = planted.Net(), Widening(lambda: nn.Linear(planted.FEATURES, 40), 40)
    first.update_fc(2)
    first.convnets[0] = net.embed
    first.fc.weight.data, first.fc.bias.data = net.head.weight.data[:2].clone(), torch.zeros(2)
    second = copy.deepcopy(first)
    second.update_fc(4)
    second.convnets[0] = old_branch or net.embed
    second.fc.weight.data[:2], second.fc.bias.data = 0, torch.tensor([0, 0, 1.0, 0])
    second.fc.weight.data[:, :40] = net.head.weight.data
    return [first, second]


def test_a_frozen_branch_comes_out_as_unchanged(tmp_path):
    models = widening()
    result = run(tmp_path, models, analyses=["collapse", "probes"], replay=list(range(40)))
    assert result.summary["accuracy"] == matrix(lambda i, x: models[i](x)["logits"])
    (account,) = result.summary["accounts"]
    assert account["causes"]["competition"] == account["lost"] > 0.2
    assert account["causes"]["degradation"] == account["misalignment"] == 0
    assert account["causes"]["drift"] is None
    later = result.features.query("checkpoint == 1")
    assert set(later.fate) <= {"kept", "new"} and later.drift_angle.max() < 0.1
    assert not result.directions(0)[:, 0, 40:].any()
    assert "first 40 units are unchanged" in result.html()
    x = TASKS[0].test.tensors[0]
    restored = result.edited(0, restore=later.feature.tolist())(x)["logits"]
    torch.testing.assert_close(restored, models[1](x)["logits"], atol=1e-3, rtol=0)
    assert cl_interp.Stream(result.context, [0, 1])[0].shape[1:] == (2, 80)


def test_what_only_the_new_branch_holds_is_misaligned_and_not_degraded(tmp_path):
    result = run(tmp_path, widening(planted.damaged("degradation").embed), scenario="task")
    (account,) = result.summary["accounts"]
    assert account["misalignment"] > 0.3 and abs(account["causes"]["degradation"]) < 0.01


def test_the_ntk_says_that_it_does_not_apply(tmp_path):
    with pytest.raises(InputError, match="does not apply to a model that widens"):
        run(tmp_path, widening(), analyses=["ntk"])


def random_features(width):
    """As RanPAC: a wide random layer, and a head fitted to it."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(planted.FEATURES, width), nn.ReLU(), nn.Linear(width, 4))
    x, y = (torch.cat([task.train.tensors[n][:40] for task in TASKS]) for n in range(2))
    h = net[:2](x).detach()
    net[2].weight.data = (torch.linalg.pinv(h, rtol=1e-2) @ torch.eye(4)[y]).T
    return net


def test_the_widest_site_is_studied_and_a_wider_one_refused(tmp_path):
    net, tasks = random_features(16384), planted.tasks(60, 30)
    result = run(tmp_path / "a", [net, net], tasks=tasks, analyses=["collapse", "probes"])
    assert result.summary["accounts"][0]["causes"]["degradation"] == 0
    with pytest.raises(InputError, match="limit is 16384"):
        run(tmp_path / "b", [random_features(16385)] * 2, tasks=tasks)


def test_a_map_in_two_factors_is_the_same_map(monkeypatch):
    torch.manual_seed(0)
    later = torch.randn(30, 50)
    earlier = later + 0.1 * later[:, :1]
    whole = regression.predict_earlier(later, earlier)
    monkeypatch.setattr(regression, "MOST_AXES", 40)
    factored = regression.predict_earlier(later, earlier)
    assert factored.right is not None
    torch.testing.assert_close(factored(later + 1), whole(later + 1))


def test_collapse_needs_the_scatter_only_in_the_span_of_the_means():
    torch.manual_seed(0)
    h, y = torch.randn(90, 12), torch.arange(90) % 3
    whole = class_moments(h, y)
    within = class_moments(h, y, basis=torch.linalg.qr(whole.means.T).Q)
    assert neural_collapse(within).nc1 == pytest.approx(neural_collapse(whole).nc1)
