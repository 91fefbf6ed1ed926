import copy

import pytest
import safetensors.torch
import torch
from pytest import approx

import cl_interp
from cl_interp.analyses import probes
from cl_interp.analyses.probes import Views, fit_probe, remember, repaired_head
from tests.cl_interp.analyses.studies import WIDTH, blobs, drifting, first_rows


@pytest.mark.parametrize("shared", [False, True])
def test_an_affine_drift_is_followed_without_any_buffer(shared):
    torch.manual_seed(0)
    maps = [torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q * (1 + i) for i in range(3)]
    tasks, memory = [blobs([2 * i, 2 * i + 1], 300, seed=i, spread=0.7) for i in range(3)], None
    for now, (x, y) in enumerate(tasks):
        views = Views([x @ maps[i] + i for i in range(now + 1)], y)
        memory = remember(memory, views, shared=shared)
    x, y = map(torch.cat, zip(*tasks, strict=True))
    h = x @ maps[2] + 2
    means = torch.stack([h[y == c].mean(0) for c in range(6)])
    torch.testing.assert_close(memory.means[-1].float(), means, atol=0.1, rtol=0)
    within = (h - means[y]).T.cov()
    assert (memory.covariances.mean(0) - within).norm() < 0.02 * within.norm()
    scores = [
        (head(h).argmax(1) == y).double().mean()
        for head in (repaired_head(memory), fit_probe(h, y))
    ]
    assert float(scores[0]) == approx(float(scores[1]), abs=0.015)


def test_repair_reads_no_old_image_outside_the_buffer(tmp_path):
    buffers = [[], [0, 1, 2, 3], [0, 1, 120, 121]]
    context = cl_interp.record(drifting(replay=buffers), tmp_path)

    def forgetful(allowed):
        """A store in which time moves on to the latest task or checkpoint that is asked for, and
        every older row that is not in the buffer then turns into nonsense."""
        now, guarded = 0, copy.copy(context)

        def batches(checkpoint, task, split, site, rows):
            nonlocal now
            assert split == "train"
            now = max(now, checkpoint, task)
            h = torch.cat(list(context.batches(checkpoint, task, split, site)))
            if task < now:
                h[~torch.isin(context.rows(task, split).ids, torch.tensor(allowed[now]))] = 1e3
            return [h[rows]]

        vars(guarded)["batches"] = batches
        return guarded

    expected = probes.repair(context).weight
    assert torch.equal(probes.repair(forgetful(buffers)).weight, expected)
    assert not torch.allclose(
        probes.repair(forgetful([[], [0, 1, 2], buffers[2]])).weight, expected
    )


@pytest.mark.parametrize("scenario", ["class", "task", "domain"])
def test_the_file_loads_into_the_model_and_scores_what_the_summary_says(scenario, tmp_path):
    study = drifting(scenario, replay=first_rows(10))
    context = cl_interp.record(study, tmp_path)
    findings, model = probes.ANALYSIS.compute(context), copy.deepcopy(study.checkpoints[-1]).cpu()
    model[2].load_state_dict(safetensors.torch.load(findings.files["repaired_head.safetensors"]))
    right = [
        study.layout.predict(model(x), task, 2) == study.layout.targets(y)
        for task, (x, y) in enumerate(task.test.tensors for task in study.tasks)
    ]
    scores = findings.summary["repair"]
    assert float(torch.cat(right).double().mean()) == approx(scores["repaired"])
    assert scores["head"] == approx(sum(context.accuracy()[-1]) / 3)
    assert scores["repaired"] > scores["probe"] - 0.03
    assert scenario == "task" or scores["repaired"] > scores["head"] + 0.1
