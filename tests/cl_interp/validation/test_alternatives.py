"""Studies that load cleanly and would give a wrong report."""

import copy
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.utils.data import TensorDataset

import cl_interp
from cl_interp import InputError, Task
from cl_interp.training import Schedule, train
from tests.cl_interp import pictures, planted
from tests.cl_interp.data.digits import LABELS, inputs, write_digits, write_study

ARGS = {"in_chans": 1, "num_classes": 10, "layers": [1, 1, 1, 1], "channels": [16] * 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A ResNet that learned 8-pixel digits, normalised with mean 0.3 and std 0.4."""
    folder = write_digits(tmp_path_factory.mktemp("defaults"))
    task = Task(*(TensorDataset(inputs(x), torch.tensor(LABELS[x])) for x in ("train", "test")))
    torch.manual_seed(0)
    model = timm.create_model("resnet10t", **ARGS)
    study = train(model, [task], scenario="class", schedule=Schedule(12, 40, 1e-2))
    saved = tmp_path_factory.mktemp("saved")
    save_file(study.checkpoints[0].state_dict(), saved / "net.safetensors")
    return folder, saved / "net.safetensors"


def record(folder, tmp_path, **data):
    source, weights = folder
    model = {"timm": "resnet10t", "args": ARGS}
    write_study(tmp_path, source, data, model, tasks=1, checkpoints=[str(weights)])
    return cl_interp.record(tmp_path / "study.toml", tmp_path / "out")


def test_a_published_size_that_the_model_never_saw_is_refused(folder, tmp_path):
    with pytest.raises(InputError, match="on images at their own size"):
        record(folder, tmp_path, test_samples_per_task=100, samples_per_task=10)


def test_the_preprocessing_of_training_is_taken(folder, tmp_path):
    assert record(folder, tmp_path, mean=0.3, std=0.4).accuracy()[0][0] > 0.7


def test_a_missing_normalisation_is_refused(tmp_path):
    """A nearest-mean classifier of images normalised with a small std, by a factory."""
    source, labels = write_digits(tmp_path / "data"), torch.tensor(LABELS["train"])
    x = ((inputs("train") * 0.4 + 0.3 - 0.47) / 0.24).flatten(1)
    means = torch.stack([x[labels == label].mean(0) for label in range(10)])
    save_file({"1.weight": means, "1.bias": -means.square().sum(1) / 2}, tmp_path / "a.safetensors")
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    model = {"factory": "net.py:build"}
    write_study(tmp_path, source, (), model, tasks=1, checkpoints=["a.safetensors"])
    with pytest.raises(InputError, match=r"on images normalised with mean 0\.47"):
        cl_interp.record(tmp_path / "study.toml", tmp_path / "out")


def test_checkpoints_out_of_order_are_refused(tmp_path):
    study = pictures.trained(pictures.convnet, "class", ((0, 1, 2), (3, 4, 5), (6, 7, 8)))
    swapped = replace(study, checkpoints=[study.checkpoints[i] for i in (0, 2, 1)], replay=None)
    with pytest.raises(InputError, match="in the order of training"):
        cl_interp.record(swapped, tmp_path)
    cl_interp.record(replace(swapped, check=False), tmp_path)


def test_tasks_out_of_order_are_refused(tmp_path):
    study = pictures.trained(pictures.convnet, "class", ((0, 1), (2, 3), (4, 5), (6, 7), (8, 9)))
    swapped = replace(study, tasks=[study.tasks[i] for i in (0, 1, 2, 4, 3)], replay=None)
    with pytest.raises(InputError, match="in the order of training"):
        cl_interp.record(swapped, tmp_path)


def test_a_task_that_was_never_learned_is_only_warned_of(tmp_path):
    study = pictures.trained(pictures.convnet, "class", ((0, 1, 2), (3, 4, 5), (6, 7, 8)))
    barely = copy.deepcopy(study.checkpoints[1])
    barely[-1].bias.data += 1e-3
    stuck = replace(study, checkpoints=[*study.checkpoints[:2], barely])
    with pytest.warns(UserWarning, match="checkpoint 2 scores .* task 2, its own"):
        cl_interp.record(stuck, tmp_path)


def test_a_damaged_copy_of_a_model_that_knows_every_task_is_only_warned_of(tmp_path):
    damaged = planted.Net()
    damaged.head.weight.data[2:] = 0
    with pytest.warns(UserWarning, match="Check that it is the right file"):
        cl_interp.record(planted.study(damaged), tmp_path)
