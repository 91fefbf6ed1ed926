import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from torch import nn
from torch.utils.data import TensorDataset

import cl_interp
from cl_interp import InitialData, Task
from cl_interp.result_files.standard_metrics import standard_metrics
from tests.cl_interp import planted
from tests.cl_interp.methods.runs import run, study

SIZES, CLASSES = (40, 90, 60), np.arange(9).reshape(3, 3).tolist()


def blobs(task, count, seed):
    labels = torch.tensor(CLASSES[task]).repeat(count)[:count]
    noise = torch.randn(count, 9, generator=torch.Generator().manual_seed(seed + task))
    return TensorDataset(1.5 * torch.eye(9)[labels] + noise, labels)


BLOBS = [Task(blobs(t, 90, 0), blobs(t, size, 9), CLASSES[t]) for t, size in enumerate(SIZES)]


def noisy_head(seed, noise=0.3):
    torch.manual_seed(seed)
    head = nn.Linear(9, 9)
    head.weight.data = torch.eye(9) + noise * torch.randn(9, 9)
    return nn.Sequential(nn.Identity(), head)


def test_the_standard_figures_are_those_of_their_definitions(tmp_path):
    initial, *models = [noisy_head(9, 5), *map(noisy_head, range(3))]
    context = cl_interp.record(study(models, tasks=BLOBS, initial=initial), tmp_path)
    found = standard_metrics(context)

    def picks(model, task, among):
        logits = model(BLOBS[task].test.tensors[0]).detach().numpy()
        return np.array(among)[logits[:, among].argmax(1)]

    def right(model, task, seen):
        return picks(model, task, range(3 * seen + 3)) == BLOBS[task].test.tensors[1].numpy()

    r = np.array([[right(m, j, max(i, j)).mean() for j in range(3)] for i, m in enumerate(models)])
    pooled = [np.concatenate([right(m, j, i) for j in range(i + 1)]) for i, m in enumerate(models)]
    x, y = BLOBS[0].test.tensors
    expected = {
        "final_accuracy": r[2].mean(),
        "average_incremental_accuracy": np.mean([right.mean() for right in pooled]),
        "forgetting": np.mean([r[:2, 0].max() - r[2, 0], r[1, 1] - r[2, 1]]),
        "backward_transfer": (r[2] - r.diagonal())[:2].mean(),
        "forward_transfer": np.mean([r[j - 1, j] - right(initial, j, j).mean() for j in (1, 2)]),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["task_il_accuracy"][2][0] == np.mean(picks(models[2], 0, range(3)) == y.numpy())
    confused = np.bincount(picks(models[2], 1, range(9)) // 3) / SIZES[1]
    assert found["task_confusion"][1] == pytest.approx(confused)
    top5 = top_k_accuracy_score(y, models[2](x).detach(), k=5, labels=range(9))
    assert found["top5_accuracy"][2][0] == pytest.approx(top5)


def test_a_frozen_backbone_has_no_deep_forgetting_and_a_damaged_one_has(tmp_path):
    frozen = run(tmp_path / "a", list(map(noisy_head, range(3))), tasks=BLOBS, analyses=["probes"])
    last = frozen.tables["probes_accuracy"].query("checkpoint == 2")
    assert last.deep.max() > 0.1 and not last.deep_controlled.any()
    models = [planted.Net(), planted.damaged("degradation")]
    table = run(tmp_path / "b", models, analyses=["probes"]).tables["probes_accuracy"]
    assert table.query("checkpoint == 1 and task == 0").deep_controlled.item() > 0.3


@pytest.mark.parametrize("outputs", [None, "labels"])
def test_the_initial_model_gets_an_account_of_what_it_knew(tmp_path, outputs):
    known = InitialData(*(planted.examples([0, 1], 300, seed) for seed in (5, 6)), outputs=outputs)
    damaged = planted.damaged("degradation")
    damaged.head.weight.data[:2] = 0  # The later head no longer has those classes.
    tasks = planted.tasks(300, 100)[1:]
    settings = {
        "tasks": tasks,
        "outputs": "labels",
        "initial": planted.Net(),
        "initial_data": known,
    }
    result = run(tmp_path, [damaged], **settings)
    (account,) = result.summary["initial"]["accounts"]
    assert (account["before"], account["after"]) == (-1, 0)
    assert account["causes"]["degradation"] > 0.3 and account["causes"]["readout"] == 0
    assert "What the initial model knew" in result.html()
    assert len(cl_interp.Result.load(tmp_path / "initial").features)
    assert cl_interp.run(tmp_path, tmp_path).summary["initial"] == result.summary["initial"]
