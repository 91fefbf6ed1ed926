import shutil
import tomllib

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch import nn
from torch.nn.functional import normalize

import cl_interp
from cl_interp import InputError
from cl_interp.checkpoints.inspection import describe
from cl_interp.checkpoints.saved import load_weights
from tests.cl_interp import planted
from tests.cl_interp.checkpoints import nets
from tests.cl_interp.data import digits as data
from tests.cl_interp.methods.runs import TASKS, matrix, run, study

NETS = [planted.Net(), planted.damaged("competition")]
X, Y = (torch.cat([task.train.tensors[n] for task in TASKS]) for n in range(2))


def unit_means(features, labels, classes):
    h = features.detach().numpy()
    h = h / np.linalg.norm(h, axis=1, keepdims=True)
    means = np.stack([h[labels.numpy() == c].mean(0) for c in range(classes)])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def nearest(means, features):
    return -torch.tensor(cdist(normalize(features).detach().numpy(), means))


def test_the_account_goes_through_the_nearest_mean_and_the_head_stands_beside_it(tmp_path):
    result = run(tmp_path, NETS, classifier="nearest_mean")
    means = unit_means(NETS[0].embed(X), Y, 4)
    assert result.summary["accuracy"] == matrix(lambda i, x: nearest(means, NETS[i].embed(x)))
    assert result.summary["metrics"]["head_accuracy"] == matrix(lambda i, x: NETS[i](x))
    (account,) = result.summary["accounts"]
    assert account["lost"] == account["causes"]["competition"] < 0.1
    assert "all training images" in result.html()


def test_means_come_from_the_buffer_as_it_stood_after_each_task(tmp_path):
    buffers = [
        [row for c in range(seen) for row in (c == Y).nonzero()[:each, 0].tolist()]
        for seen, each in [(2, 14), (4, 10)]
    ]
    context = cl_interp.record(study(NETS, classifier="nearest_mean", replay=buffers), tmp_path)
    means = [unit_means(NETS[0].embed(X[x]), Y[x], 2 * i + 2) for i, x in enumerate(buffers)]
    assert context.accuracy() == matrix(lambda i, x: nearest(means[i], NETS[i].embed(x)))


def test_prototypes_of_another_width_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"shape \(4, 7\).*hook_out"):
        run(tmp_path, NETS, classifier="nearest_mean", prototypes=torch.ones(4, 7))


@pytest.mark.parametrize("given", [[[0.5, -0.8]], [[1, 0], [[1, 0], [0.5, -0.8]]]])
def test_bias_correction_is_part_of_the_readout(tmp_path, given):
    result = run(tmp_path, NETS, bias_correction=given)
    scale, shift = torch.tensor([[1, 1, 0.5, 0.5], [0, 0, -0.8, -0.8]])
    assert result.summary["accuracy"] == matrix(lambda i, x: NETS[i](x) * scale + shift)
    assert result.summary["accounts"][0]["lost"] < 0.05


@pytest.mark.parametrize("given", [[[0, 1]], [[1, 0]] * 3, [["a", 1]], [[[1, 0]] * 3]])
def test_a_bias_correction_that_cannot_be_meant_is_refused(given):
    with pytest.raises(InputError, match="bias_correction"):
        study(NETS, bias_correction=given)


class ZeroShot(nn.Module):
    """As CLIP: a projection, and then the cosine with a fixed vector for each class."""

    def __init__(self, net, as_module):
        super().__init__()
        turn = planted.AXES.clone()
        self.projection = nn.Linear(40, 40, bias=False) if as_module else nn.Parameter(turn.T)
        if as_module:
            self.projection.weight.data = turn
        self.register_buffer("texts", normalize(planted.Net().head.weight.data @ turn.T))
        self.embed, self.pool = net.embed, nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten())

    def forward(self, x):
        h, project = self.pool(self.embed(x[:, None].repeat(1, 2, 1)).mT), self.projection
        return 10 * normalize(project(h) if callable(project) else h @ project) @ self.texts.T


@pytest.mark.parametrize("as_module", [True, False])
def test_the_account_goes_through_fixed_vectors_after_a_projection(tmp_path, as_module):
    models = [ZeroShot(x, as_module) for x in (planted.Net(), planted.damaged("degradation"))]
    result = run(tmp_path, models, scenario="task")
    (account,) = result.summary["accounts"]
    assert account["causes"]["readout"] == 0 and account["causes"]["degradation"] > 0.3


class Reweighted(nn.Linear):
    def twice(self, h):
        return 2 * self.forward(h)


class CallsAMethod(planted.Net):
    def forward(self, x):
        return self.head.twice(self.embed(x))


def test_a_head_may_be_a_method(tmp_path):
    model = CallsAMethod()
    model.head.__class__ = Reweighted
    context = cl_interp.record(study([model] * 2, head="head.twice"), tmp_path)
    torch.testing.assert_close(context.head(0).weight, 2 * model.head.weight)


def test_a_tensor_that_was_saved_beside_the_state_dict_is_loaded():
    model, saved = planted.Net(), planted.Net().state_dict() | {"W_rand": torch.ones(2, 3)}
    model.W_rand = torch.zeros(2, 3)
    assert load_weights(model, saved, 0).model.W_rand.all()


def test_a_model_that_returns_features_is_read_by_given_vectors(tmp_path):
    vectors = NETS[0].head.weight.data
    settings = {"classifier": "nearest_mean", "prototypes": vectors, "head": "hook_out"}
    result = run(tmp_path, [NETS[0].embed] * 2, **settings)
    assert result.summary["accuracy"] == matrix(
        lambda i, x: NETS[0].embed(x) @ normalize(vectors).T
    )
    assert result.summary["metrics"]["head_accuracy"] is None


@pytest.fixture
def mammoth(tmp_path, digits):
    """Writes a run of two tasks in Mammoth's layout, and gives its study file."""
    shutil.copy(nets.__file__, tmp_path)
    torch.manual_seed(0)
    net, labels = nets.Mammoth().eval(), torch.tensor(data.LABELS["train"])
    pixels = torch.tensor(data.PIXELS["train"])[:, None] / 255

    def write(method, model=(), **top):
        for task in range(2):
            rows = (labels < 2 * task + 2).nonzero()[: 12 + 12 * task, 0]
            buffer = {
                "examples": torch.cat([pixels[rows], torch.zeros(3, 1, 8, 8)]),
                "labels": torch.cat([labels[rows], torch.zeros(3).long()]),
            }
            state = {f"net.{name}": x for name, x in net.state_dict().items()}
            saved = {"model": state, "args": {"model": method}, "buffer": buffer}
            torch.save(saved, tmp_path / f"run_{task}.pt")
        model = {"factory": "nets.py:Mammoth"} | dict(model)
        prepared = {"mean": 0.3, "std": 0.4}
        top = {"checkpoints": "run_*.pt", "check": False} | top
        return data.write_study(tmp_path, digits, prepared, model, **top)

    write.net, write.rows = net, (labels < 4).nonzero()[:24, 0]
    return write


def test_a_file_that_says_icarl_is_read_by_the_means_of_its_buffer(tmp_path, mammoth):
    context = cl_interp.record(mammoth("icarl", replay={"buffer": True}), tmp_path / "out")
    x, y = data.inputs("train")[mammoth.rows], torch.tensor(data.LABELS["train"])[mammoth.rows]
    means = unit_means(mammoth.net.features(torch.cat([x, x.flip(-1)])), y.repeat(2), 4)
    test = data.inputs("test")[context.rows(0, "test").ids]
    assert context.predictions(1, 0).equal(nearest(means, mammoth.net.features(test)).argmax(1))
    first = np.flatnonzero(data.LABELS["train"] < 2)[:12]
    assert context.manifest.replay == [[], first.tolist()]


def test_a_file_that_says_bic_is_not_read_by_its_head_unasked(mammoth):
    with pytest.raises(InputError, match=r"'bic'.*bias_correction"):
        cl_interp.read_study(mammoth("bic"))
    assert cl_interp.read_study(mammoth("bic", {"classifier": "head"})).classifier == "head"
    assert cl_interp.read_study(mammoth("bic", {"bias_correction": [[0.9, 0]]})).corrections


@pytest.mark.parametrize("saved_as", ["array", "list", "files"])
def test_saved_class_means_are_used_unasked(tmp_path, mammoth, saved_as):
    path = mammoth("er", {"prototypes": "means_*.npy"} if saved_as == "files" else {})
    means = np.random.default_rng(0).normal(size=(4, nets.WIDTH))
    for task in range(2):
        own, file = means[: 2 * task + 2], tmp_path / f"run_{task}.pt"
        np.save(tmp_path / f"means_{task}.npy", own)
        added = {"array": {"class_means": own}, "list": {"exemplar_means": list(torch.tensor(own))}}
        torch.save(torch.load(file) | added.get(saved_as, {}), file)
    context = cl_interp.record(path, tmp_path / "out")
    features = mammoth.net.features(data.inputs("test")[context.rows(1, "test").ids])
    wanted = nearest(means / np.linalg.norm(means, axis=1, keepdims=True), features)
    assert context.predictions(1, 1).equal(wanted.argmax(1))


@pytest.mark.parametrize("dataset", ["seq-cifar10", "mine"])
def test_inspect_reads_a_mammoth_run_that_stopped_early(tmp_path, dataset):
    order, logged = [2, 9, 6, 4, 0, 3, 1, 7, 8, 5], [[75.0], [0.5, 84.0], [17.0, 25.5, 75.0]]
    args = {"dataset": dataset, "model": "icarl", "backbone": "resnet18", "class_order": order}
    for task in range(3):
        saved = {
            "model": {"net.classifier.weight": torch.randn(10, 8)},
            "args": args | {"num_classes": 10, "permute_classes": True},
            "buffer": {
                "examples": torch.ones(2 * task + 2, 1),
                "labels": torch.arange(2 * task + 2),
            },
            "results": [logged[: task + 1], logged[: task + 1], {"accs": []}],
        }
        torch.save(saved, tmp_path / f"run_{task}.pt")
    draft = tomllib.loads(describe(sorted(tmp_path.glob("*.pt"))))
    assert draft["tasks"] == [[4, 6], [0, 5], [3, 9]]
    assert draft["expected_accuracy"] == [[0.75], [0.005, 0.84], [0.17, 0.255, 0.75]]
    assert draft["model"] == {
        "factory": "backbone.ResNetBlock:resnet18",
        "args": {"num_classes": 10},
        "classifier": "nearest_mean",
    }
    assert draft["replay"] == {"buffer": True}
