"""Shared layers, half precision, batch sizes and devices, and the shards that a run leaves."""

import copy
from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch import nn

import cl_interp
from cl_interp import InputError
from cl_interp.models.model import Model
from cl_interp.recording.precision import flipped_share
from cl_interp.recording.trunk import shared_site
from tests.cl_interp import pictures, planted

INPUTS = pictures.images((0, 1), 8, 0).tensors[0]


def nudged(model, *prefixes):
    model = copy.deepcopy(model).eval()
    for name, weight in model.state_dict().items():
        if name.startswith(prefixes) and weight.is_floating_point():
            weight += 0.05 * torch.rand_like(weight)
    return model


@pytest.mark.parametrize(
    ("changed", "site"),
    [
        (("head",), "features"),
        (("blocks.2", "norm", "head"), "blocks.1"),
        (("blocks.1.mlp.fc2.bias",), "blocks.0"),
        (("blocks.0.attn", "head"), None),
        (("cls_token",), None),
    ],
)
def test_the_shared_site_is_the_last_before_a_changed_weight(changed, site):
    first = pictures.vit(depth=3)
    assert shared_site(Model(first, INPUTS), Model(nudged(first, *changed), INPUTS)) == site


class Rare(nn.Module):
    """Its expert runs only on inputs unlike those that the model is tried on."""

    def __init__(self):
        super().__init__()
        self.expert, self.head = nn.Linear(192, 192), nn.Linear(192, 4)
        self.limit = 100

    def forward(self, x):
        x = x.flatten(1)
        return self.head(self.expert(x) if x.max() > self.limit else x)


def test_a_changed_layer_that_the_examples_never_reach_is_not_shared():
    first = Rare()
    assert shared_site(Model(first, INPUTS), Model(nudged(first, "head"), INPUTS)) == "features"
    assert shared_site(Model(first, INPUTS), Model(nudged(first, "expert"), INPUTS)) is None
    other = nudged(first, "head")
    other.limit = 50
    assert shared_site(Model(first, INPUTS), Model(other, INPUTS)) is None


SEEN = Counter()


class Tally(nn.Identity):
    def forward(self, x):
        SEEN[len(x)] += 1
        return x


def test_frozen_layers_run_once_and_the_store_holds_each_models_own_values(tmp_path):
    first = pictures.vit(depth=3)
    first.norm_pre = Tally()
    models = [first.eval(), nudged(first, "blocks.1", "head"), nudged(first, "blocks.2", "head")]
    study = cl_interp.Study(
        scenario="class",
        tasks=pictures.tasks(),
        checkpoints=models,
        sites=["blocks.0", "blocks.1"],
        tokens="all",
        batch_size=120,
        check=False,
    )
    SEEN.clear()
    context = cl_interp.record(study, tmp_path)
    assert SEEN[120] == 3  # one pass for each task's training images, not one for each checkpoint
    inputs = study.tasks[1].train.tensors[0]
    for index, model in enumerate(models):
        torch.testing.assert_close(context.logits(index, 1, "train"), model(inputs))
        for blocks in (1, 2):
            (stored,) = context.batches(index, 1, "train", f"blocks.{blocks - 1}")
            expected = model.blocks[:blocks](model._pos_embed(model.patch_embed(inputs)))
            torch.testing.assert_close(stored, expected)


def store_bytes(folder):
    return sum(path.stat().st_size for path in (folder / "store/shards").iterdir())


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_finds_the_same_causes_from_a_smaller_store(precision, tmp_path):
    before = planted.Net(depth=2)
    after = planted.moved(before, planted.OLD, planted.turned(planted.OLD, 85.0))
    study = planted.study(after, before, sites=["blocks.0", "features"], dictionary=planted.QUICK)
    full = cl_interp.run(replace(study, precision="float32"), tmp_path / "full")
    half = cl_interp.run(replace(study, precision=precision), tmp_path / "half")
    assert half.context.activations(0, 0, "test").dtype == torch.float32
    assert store_bytes(tmp_path / "half") < 0.7 * store_bytes(tmp_path / "full")
    for table in ("accounts", "depth"):
        assert len(half.summary[table]) == len(full.summary[table]) > 0
        for ours, theirs in zip(half.summary[table], full.summary[table], strict=True):
            assert ours["causes"] == pytest.approx(theirs["causes"], abs=0.015)


def test_a_batch_that_overflows_half_precision_is_recorded_in_full(tmp_path):
    net = planted.Net()
    net.embed.weight.data *= 1e6
    context = cl_interp.record(planted.study(net, net, precision="float16", check=False), tmp_path)
    expected = net.embed(planted.tasks()[0].test.tensors[0])
    torch.testing.assert_close(context.activations(0, 0, "test"), expected, rtol=1e-4, atol=1)


def test_the_check_of_half_precision_fails_where_a_large_mean_swamps_the_features():
    inputs, net = planted.tasks()[0].test.tensors[0], planted.Net()
    assert flipped_share(Model(net, inputs[:8]), inputs, ["features"], torch.arange(2)) == 0
    net.embed.bias.data += 300 * planted.AXES[:, -1]
    assert flipped_share(Model(net, inputs[:8]), inputs, ["features"], torch.arange(2)) > 1


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ({"device": "gpu"}, "`device` 'gpu'"),
        ({"device": "cuda:99"}, "`device` 'cuda:99'"),
        ({"precision": "half"}, "float16"),
        ({"batch_size": 0}, "`batch_size` is 0"),
    ],
)
def test_a_setting_that_cannot_be_met_is_named(setting, said, tmp_path):
    with pytest.raises(InputError, match=said):
        cl_interp.record(planted.study(planted.Net(), **setting), tmp_path)


def test_a_changed_study_leaves_the_store_that_it_would_have_made_afresh(tmp_path):
    def run(cause, folder):
        study = planted.study(planted.damaged(cause), dictionary=planted.QUICK, device="cpu")
        cl_interp.run(study, folder)
        return {path.name for path in (folder / "store/shards").iterdir()}

    old = run("shift", tmp_path / "used")
    mine = tmp_path / "used/store/shards" / f"{'0' * 32}.safetensors"
    mine.write_text("not a shard")
    new = run("drift", tmp_path / "used")
    assert new == run("drift", tmp_path / "fresh") | {mine.name} and old - new


def test_a_model_that_changes_after_its_store_was_pruned_is_not_served_stale(tmp_path):
    def saved(scale):
        (tmp_path / "scale.txt").write_text(str(scale))
        return tmp_path / "study.toml"

    (tmp_path / "data").mkdir()
    (tmp_path / "nets.py").write_text(SCALED_NET)
    for task, net in enumerate((planted.Net(), planted.damaged("shift"))):
        torch.save(net.state_dict(), tmp_path / f"task{task}.pt")
    for split in ("train", "test"):
        x, y = planted.examples([0, 1, 2, 3], 200, len(split)).tensors
        pd.DataFrame({"x": x.tolist(), "label": y}).to_parquet(tmp_path / f"data/{split}.parquet")
    (tmp_path / "study.toml").write_text(SCALED_STUDY)
    for _ in range(2):  # The second run loads no model.
        first = cl_interp.run(saved(1), tmp_path / "out").context.logits(0, 0, "test").clone()
    second = cl_interp.record(saved(2), tmp_path / "out").logits(0, 0, "test")
    torch.testing.assert_close(second, 2 * first)


SCALED_NET = """
import os
from pathlib import Path
from tests.cl_interp import planted

class Net(planted.Net):
    def forward(self, x):
        return super().forward(x) * float(os.environ["SCALE_OF_THE_TEST"])

def build():
    os.environ["SCALE_OF_THE_TEST"] = Path(__file__).with_name("scale.txt").read_text()
    return Net()
"""
SCALED_STUDY = """
scenario = "class"
tasks = 2
checkpoints = "task*.pt"
analyses = []
model = { factory = "nets.py:build" }
data = { source = "data" }
dictionary = { fits = 1, latents = 8 }
"""


def test_what_an_analysis_has_kept_outlasts_a_run_that_does_not_use_it(tmp_path):
    study = planted.study(planted.damaged("shift"), dictionary=planted.QUICK)
    cl_interp.record(study, tmp_path).cached("mine", lambda: {"x": torch.ones(1)})
    context = cl_interp.run(study, tmp_path).context
    assert context.cached("mine", lambda: {"x": torch.zeros(1)})["x"] == 1
