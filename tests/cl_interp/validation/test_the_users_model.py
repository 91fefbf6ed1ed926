"""Models that load and run, and are not what the user trained or would be scored unfairly."""

import copy
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import cl_interp
from cl_interp import InputError, Task
from tests.cl_interp import pictures, planted
from tests.cl_interp.checkpoints import layouts
from tests.cl_interp.data.digits import write_digits

PROMPTED = """
import torch
from nets import WIDTH, Plain

class Prompted(Plain):
    def __init__(self, task, counts):
        super().__init__()
        self.task_count = task if counts else 0
        self.prompts = torch.nn.Parameter(torch.zeros(3, WIDTH))
        self.keys = torch.nn.Parameter(torch.zeros(2, WIDTH))

    def forward(self, x):
        h = self.features(x)
        chosen = (h @ self.keys.T).argmax(1, keepdim=True)
        return self.fc(h + self.prompts[: self.task_count + 1].sum(0) + 1e-3 * chosen)
"""


def test_weights_that_changed_and_change_nothing_are_named(tmp_path):
    """Keys have no gradient either, but they do choose."""

    def saved(task):
        prompts = 0.01 * (torch.arange(3) <= task)[:, None].expand(3, 48)
        keys = torch.randn(2, 48, generator=torch.Generator().manual_seed(task))
        return layouts.plain(task) | {"prompts": prompts.clone(), "keys": keys}

    def record(**model):
        file = layouts.save_run(tmp_path, digits, saved, **model)
        file.write_text(file.read_text().replace("nets.py:Plain", "prompted.py:Prompted"))
        return cl_interp.record(file, tmp_path / "out")

    digits = write_digits(tmp_path / "data")
    (tmp_path / "prompted.py").write_text(PROMPTED)
    with pytest.raises(InputError, match=r"1\.pt: training changed prompts, but"):
        record(args={"counts": False})
    uncounted = record(args={"counts": False}, ignore=["prompts"]).logits(2, 0, "test")
    assert not record(args={"counts": True}).logits(2, 0, "test").allclose(uncounted)


def test_the_last_model_given_for_every_task_is_refused_unless_the_log_agrees(tmp_path):
    last = planted.damaged("degradation")
    with pytest.raises(InputError, match="are identical"):
        cl_interp.record(study := planted.study(last, last), tmp_path)
    logged = cl_interp.record(replace(study, check=False), tmp_path).accuracy()
    assert cl_interp.record(replace(study, expected_accuracy=logged), tmp_path).accuracy() == logged


class Voting(planted.Net):
    """Favours the task whose features most of the batch has."""

    def forward(self, x):
        votes = x[:, :12].reshape(len(x), 2, 6).sum(2) + 3 * x[:, 12:14]
        chosen = votes.argmax(1).mode().values
        return self.head(self.embed(x) + 5 * planted.AXES[:, [6 * chosen, 6 * chosen + 3]].sum(1))


def test_a_model_that_votes_over_its_batch_is_scored_one_image_at_a_time(tmp_path):
    net, tasks = Voting(), planted.tasks(100, 100)
    study = planted.study(net, net, tasks=tasks, dictionary=planted.QUICK)
    result, (inputs, labels) = cl_interp.run(study, tmp_path), tasks[0].test.tensors
    alone, together = torch.cat([net(x) for x in inputs.split(1)]), net(inputs)
    assert (together.argmax(1) == labels).sum() > (alone.argmax(1) == labels).sum() + 5
    torch.testing.assert_close(result.context.logits(1, 0, "test"), alone)
    assert result.summary["accounts"] and "each image was run alone" in result.html()


class Hungry(planted.Net):
    most = 10**6

    def forward(self, x):
        if len(x) > self.most:
            raise torch.OutOfMemoryError("no room")
        return super().forward(x)


def test_running_out_of_memory_halves_the_batch_or_stops_and_is_not_remembered(
    tmp_path, monkeypatch
):
    study = planted.study(Hungry(), Hungry(), tasks=planted.tasks(1000, 50))
    monkeypatch.setattr(Hungry, "most", 20)
    with pytest.raises(InputError, match="Out of memory"):
        cl_interp.record(study, tmp_path)
    monkeypatch.setattr(Hungry, "most", 300)
    context = cl_interp.record(study, tmp_path)
    expected = planted.Net()(study.tasks[0].train.tensors[0])
    torch.testing.assert_close(context.logits(1, 0, "train"), expected)
    assert context.manifest.sites["features"].cuts and context.head(1) is not None


class Heads(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.body = nn.Linear(planted.FEATURES, 8)
        self.heads = nn.ModuleList(nn.Linear(8, size) for size in sizes)

    def forward(self, x):
        """As in Avalanche, a head has a row for every label up to its own, and masks the others."""
        x = self.body(x)
        unused = (torch.arange(head.out_features) < head.out_features - 2 for head in self.heads)
        return [
            head(x).masked_fill(mask, -1000) for head, mask in zip(self.heads, unused, strict=True)
        ]


def restarted():
    def local(split):
        return TensorDataset(split.tensors[0], split.tensors[1] % 2)

    return [Task(local(task.train), local(task.test)) for task in planted.tasks(50, 50)]


def unnormed():
    norm = nn.BatchNorm1d(planted.FEATURES, track_running_stats=False)
    return nn.Sequential(norm, planted.Net())


@pytest.mark.parametrize(
    ("model", "settings", "said"),
    [
        (Heads(2, 4), {"scenario": "task", "outputs": "labels"}, "masks its output 2"),
        (Heads(2, 2), {"scenario": "task", "tasks": restarted()}, "renumber"),
        (Heads(2, 2), {"scenario": "domain", "tasks": restarted()}, "has 2 heads"),
        (Heads(1), {"scenario": "domain", "tasks": restarted()}, "single logit"),
        (unnormed(), {}, "BatchNorm layer '0' keeps no running statistics"),
    ],
)
def test_a_model_that_cannot_be_meant_so_is_refused_for_that(model, settings, said, tmp_path):
    with pytest.raises(InputError, match=said):
        cl_interp.record(planted.study(model, model, **settings), tmp_path)


def test_sync_batchnorm_and_a_train_that_returns_nothing_in_a_process_group(tmp_path):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)

    study = replace(pictures.trained(pictures.convnet, "task"), dictionary=planted.QUICK)
    odd = [
        nn.SyncBatchNorm.convert_sync_batchnorm(Frozen(*copy.deepcopy(x)))
        for x in study.checkpoints
    ]
    expected = cl_interp.run(study, tmp_path / "plain").tables["accounts"].accuracy_batchnorm
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        found = cl_interp.run(replace(study, checkpoints=odd), tmp_path / "odd").tables["accounts"]
    finally:
        dist.destroy_process_group()
    assert found.accuracy_batchnorm.tolist() == expected.tolist() and expected.notna().all()


def test_a_copy_without_its_hidden_folder_is_told_so(tmp_path):
    cl_interp.record(planted.study(planted.Net(), tasks=planted.tasks(50, 50)), tmp_path)
    shutil.rmtree(tmp_path / ".cl-interp")
    with pytest.raises(InputError, match=r"hidden folder \.cl-interp"):
        cl_interp.run(tmp_path, tmp_path)
