import copy

import pytest
import torch
from torch import nn

import cl_interp
from cl_interp import InputError
from cl_interp.checkpoints.saved import load_weights
from tests.cl_interp import planted
from tests.cl_interp.methods.runs import TASKS, matrix, run, study
from tests.cl_interp.methods.stand_ins import MultiHead, Prompted

OLD, NEW = (planted.AXES[:, start : start + 6].sum(1) for start in (0, 6))


def prompted(keys, prompts, vote=False):
    model = Prompted(planted.Net(depth=3), vote=vote)
    model.pool.prompt_key.data, model.pool.prompt.data = torch.stack(keys), torch.stack(prompts)
    return model


@pytest.mark.parametrize(
    ("keys", "prompts", "cause"),
    [
        ([NEW, OLD], [0 * OLD, NEW], "choice"),
        ([OLD, NEW], [NEW, NEW], "overwriting"),
        ([OLD, NEW], [0 * OLD, NEW], None),
    ],
)
def test_a_wrong_choice_is_told_from_an_overwritten_prompt(tmp_path, keys, prompts, cause):
    models = [prompted([OLD, NEW], [0 * OLD, 0 * NEW]), prompted(keys, prompts)]
    (account,) = run(tmp_path, models).summary["accounts"]
    parts = {name: account["prompts"][name] for name in ("choice", "overwriting", "head")}
    assert sum(parts.values()) == pytest.approx(account["lost"])
    assert parts.pop(cause, 1) > 0.9 and parts.pop("head") < 0.05 and not any(parts.values())
    assert account["prompts"]["switched"] == (cause == "choice")


def test_depth_is_that_of_the_second_pass(tmp_path):
    models = [prompted([OLD, NEW], [0 * OLD, NEW])] * 2
    manifest = cl_interp.record(study(models, sites=["depth"], check=False), tmp_path).manifest
    cuts = {site: manifest.sites[site].cuts for site in manifest.studied}
    assert cuts == {"blocks.0#1": False, "blocks.1#1": True, "blocks.2#1": True}


def test_a_figure_that_depends_on_the_batches_is_reproduced_and_reported(tmp_path):
    noisy = planted.AXES[:, 12:].sum(1)
    model = prompted([OLD, NEW + 0.3 * noisy], [0 * OLD, NEW], vote=True)
    logged = matrix(lambda i, x: torch.cat([model(batch) for batch in x.split(25)]))
    alone = matrix(lambda i, x: torch.cat([model(batch) for batch in x.split(1)]))
    assert logged[1][0] > alone[1][0] + 0.03
    with pytest.raises(InputError, match="expected_batch_size"):
        run(tmp_path, [model] * 2, expected_accuracy=logged)
    result = run(tmp_path, [model] * 2, expected_accuracy=logged, expected_batch_size=25)
    assert result.summary["accuracy"] == alone
    assert result.summary["metrics"]["batched"]["accuracy"] == logged
    assert "depends on the other images in its batch" in result.html()


def multi_head(net, tasks):
    model = MultiHead(nn.Sequential(net.embed, net.blocks), planted.WIDTH, tasks)
    for task, head in enumerate(model.classifiers.values()):
        head.weight.data, head.bias.data = net.head.weight.data.split(2)[task], torch.zeros(2)
    return model


def test_a_forward_is_told_each_images_task(tmp_path):
    first, damaged = planted.Net(depth=1), planted.damaged("degradation")
    damaged.blocks = first.blocks
    models = [multi_head(first, 1), multi_head(damaged, 2)]
    result = run(tmp_path, models, scenario="task", sites=["body.0", "features"])
    for task, (x, y) in enumerate(t.test.tensors for t in TASKS):
        right = models[1](x, task).argmax(1) == y - 2 * task
        assert result.summary["accuracy"][1][task] == right.double().mean().item()
    for account in result.summary["accounts"]:
        assert account["causes"]["readout"] == 0 and account["causes"]["degradation"] > 0.3


def test_heads_and_masks_are_added_as_the_file_has_them():
    net = planted.Net()
    loaded = load_weights(multi_head(copy.deepcopy(net), 1), multi_head(net, 2).state_dict(), 1)
    x = TASKS[1].test.tensors[0]
    torch.testing.assert_close(loaded.model(x, 1), net(x)[:, 2:])


class Counted(planted.Net):
    def forward(self, x, task_ids, test=False):
        assert test and task_ids.shape == (len(x),)
        return super().forward(x) + task_ids[:, None] * torch.tensor([0, 0, 1.0, 0])


def test_a_class_incremental_forward_is_told_only_its_newest_task(tmp_path):
    model = Counted()
    context = cl_interp.record(study([model] * 2, forward_args={"test": True}), tmp_path)
    assert context.accuracy() == matrix(lambda i, x: model(x, torch.full((len(x),), i), True))
