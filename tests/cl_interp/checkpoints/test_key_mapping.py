import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from cl_interp.checkpoints.contents import contents_of
from cl_interp.checkpoints.key_mapping import load_state
from cl_interp.checkpoints.saved import load_weights
from cl_interp.errors import InputError
from cl_interp.models.outputs import logits_of
from tests.cl_interp.checkpoints import layouts, nets
from tests.cl_interp.checkpoints.layouts import facil, mammoth, plain, pycil, under
from tests.cl_interp.data.digits import LABELS, inputs


@torch.no_grad()
def outputs(model):
    return logits_of(model.eval()(inputs("test")))


def load(saved, build=nets.Plain, task=1, prefix=None):
    def score(model):
        predicted = np.array(layouts.ORDER)[outputs(model)[:, : layouts.SEEN[task]].argmax(1)]
        newest = np.isin(LABELS["test"], layouts.TASKS[task])
        return float((predicted == LABELS["test"])[newest].mean())

    return load_state(build, contents_of(saved), task, prefix, score)


def assert_is_checkpoint(loaded, task):
    torch.testing.assert_close(outputs(loaded.model)[:, : layouts.SEEN[task]], layouts.logits(task))


def without(state, *starts):
    return {name: x for name, x in state.items() if not name.startswith(starts)}


@pytest.mark.parametrize("name", [name for name in plain(1) if "num_batches" not in name])
def test_any_missing_tensor_is_an_error_that_names_it(name):
    with pytest.raises(InputError, match=f"missing: {name}"):
        load(without(plain(1), name))


@pytest.mark.parametrize("task", [0, 1])
def test_a_missing_block_is_not_taken_for_a_list_that_grows(task):
    with pytest.raises(InputError, match=r"missing: blocks\.1\.weight"):
        load(without(plain(task), "blocks.1."), task=task)


def test_a_missing_task_head_is_an_error():
    with pytest.raises(InputError, match=r"missing: heads\.1\.weight"):
        load(without(facil(1), "heads.1."), lambda: nets.FACIL(heads=2))


@pytest.mark.parametrize("lost", ["net.embed.bias", "net.classifier."])
@pytest.mark.parametrize("build", [nets.Plain, nets.Mammoth])
def test_a_teacher_does_not_stand_in_for_missing_tensors(lost, build):
    with pytest.raises(InputError, match=r"missing: net\."):
        load(without(mammoth(1, teacher=0)["model"], lost), build)


def test_a_training_head_does_not_stand_in_for_a_missing_one():
    with pytest.raises(InputError, match=r"missing: fc\.weight"):
        load(without(plain(1), "fc.") | under("aux_fc.", layouts.junk(8)))


@pytest.mark.parametrize(
    "extra", [under("blocks.2.", nn.Conv2d(6, 6, 1).state_dict()), {"conv1.bias": torch.ones(6)}]
)
def test_a_model_built_too_small_is_refused(extra):
    with pytest.raises(InputError, match=f"more than the model.*{min(extra)}"):
        load(plain(1) | extra)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("embed.weight", (48, 9)), ("conv1.weight", (7, 1, 3, 3)), ("fc.bias", (3,))],
)
def test_a_tensor_of_the_wrong_shape_is_named(name, shape):
    with pytest.raises(InputError, match=name):
        load(plain(1) | {name: torch.zeros(shape)})


def test_another_network_is_refused_with_both_sets_of_names():
    with pytest.raises(InputError, match=r"conv1\.weight.*stage\.kernel.*factory"):
        load({"stage.kernel": torch.ones(3)})


@given(st.data())
def test_wrappers_anywhere_in_a_name_change_nothing(data):
    wrapper = st.sampled_from(["", "module.", "_orig_mod.", "module._orig_mod."])
    outer, inner = data.draw(wrapper), data.draw(wrapper)
    start = data.draw(st.sampled_from(["", "net.", "a.b."]))
    state = {start + outer + n.replace(".", f".{inner}", 1): x for n, x in plain(1).items()}
    loaded = load(state)
    assert_is_checkpoint(loaded, 1)
    assert loaded.notes == ()


def test_a_real_module_with_a_wrappers_name_is_kept():
    def build():
        inner = nn.ModuleDict({"module": nn.Linear(2, 2)})
        return nn.ModuleDict({"my_module": nn.Linear(2, 2), "my_": nn.Linear(2, 2), "a": inner})

    state = build().state_dict()
    torch.testing.assert_close(load(under("module.", state), build).model.state_dict(), state)


def test_a_model_that_wraps_the_saved_network():
    assert_is_checkpoint(load(plain(1), lambda: nn.Sequential(nn.Identity(), nets.Plain())), 1)


def test_the_better_prefix_wins_then_the_shorter():
    stale = layouts.body(0) | under("fc.", layouts.junk(8))
    better = load(under("a.", stale) | under("longer.", plain(1)))
    assert_is_checkpoint(better, 1)
    assert "'longer.'" in better.notes[0].partition("(")[0]
    assert "a.* (" in better.notes[1]
    tied = load(under("longer.", plain(1)) | under("a.", plain(1)))
    assert "longer.* (" in tied.notes[1]


@pytest.mark.parametrize("prefix", ["old_net.", "old_net", "model.old_net."])
def test_a_named_prefix_is_obeyed(prefix):
    assert_is_checkpoint(load(mammoth(1, teacher=1), nets.Mammoth, prefix=prefix), 0)


def test_a_wrong_prefix_gets_a_suggestion():
    with pytest.raises(InputError, match=r"'nett\.'.*model\.net\."):
        load(mammoth(1), nets.Mammoth, prefix="nett.")


def test_a_dead_head_is_matched_and_listed():
    loaded = load(pycil(1))
    assert outputs(loaded.model).shape[1] == 8
    assert_is_checkpoint(loaded, 1)
    assert "convnet.fc.* (2)" in loaded.notes[-1]


@pytest.mark.parametrize("build", [nets.Plain, nets.FACIL, lambda: nets.FACIL(heads=2)])
def test_a_growing_series_loads_in_any_order(build):
    template = build()
    before = {name: x.clone() for name, x in template.state_dict().items()}
    for task in (2, 0, 1):
        assert_is_checkpoint(load_weights(template, facil(task), task), task)
    torch.testing.assert_close(template.state_dict(), before)


def test_a_cosine_head_keeps_its_scale():
    features = layouts.run(1)[0](inputs("test")).detach()
    expected = 3 * layouts.logits(1) / features.norm(dim=1, keepdim=True)
    torch.testing.assert_close(outputs(load(layouts.pycil_split(1)).model), expected)


def test_buffers_grow_and_dicts_of_heads_follow_the_file():
    def build(tasks=1):
        model = nn.Module()
        model.register_buffer("active", torch.arange(2 * tasks).view(tasks, 2))
        model.register_buffer("means", torch.ones(tasks) if tasks > 1 else None)
        model.classifiers = nn.ModuleDict({f"t{t}": nn.Linear(4, t + 2) for t in range(tasks)})
        return model

    state = build(3).state_dict()
    torch.testing.assert_close(load(state, build, task=2).model.state_dict(), state)


def test_tied_weights_need_saving_once_and_must_agree():
    def build():
        model = nets.Plain()
        model.classifier = model.fc
        return model

    assert_is_checkpoint(load(plain(1), build), 1)
    with pytest.raises(InputError, match="ties"):
        load(plain(1) | under("classifier.", layouts.junk(8)), build)


def test_lazy_layers_and_half_precision_files():
    def build():
        return nn.Sequential(nn.LazyLinear(5), nn.Linear(5, 2))

    saved = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 4)).half().state_dict()
    expected = {name: x.float() for name, x in saved.items()}
    torch.testing.assert_close(load(saved, build).model.state_dict(), expected)


@pytest.mark.parametrize("part", ["blocks.0.adapter.down.weight", "blocks.1.se.fc1.bias", "prompt"])
def test_a_part_that_the_model_would_not_use_is_refused_unless_it_is_matched(part):
    saved = contents_of({"model": under("net.", plain(1) | {part: torch.ones(2)})})
    with pytest.raises(InputError, match=f"does not use: {part}"):
        load_state(nets.Plain, saved, 1, None, lambda _: 0.0)
    ignore = ["adapter", "blocks.*.se", "prompt"]
    assert_is_checkpoint(load_state(nets.Plain, saved, 1, None, lambda _: 0.0, ignore), 1)


def test_a_correction_beside_the_network_is_not_dropped():
    with pytest.raises(InputError, match=r"does not use: bias_layers\.0\.alpha"):
        load(layouts.pycil_bic(1))


def test_a_pruned_network_and_one_without_step_counts_load_as_they_ran():
    model = load(plain(1)).model
    prune.l1_unstructured(model.embed, "weight", 0.3)
    saved = without(model.state_dict(), "bn1.num_batches_tracked")
    torch.testing.assert_close(outputs(load(saved).model), outputs(model))


def test_a_model_that_insists_on_its_version_loads():
    saved = torchvision.models.mnasnet0_5().state_dict()
    loaded = load(dict(saved), torchvision.models.mnasnet0_5).model
    assert torch.equal(loaded.classifier[1].weight, saved["classifier.1.weight"])


def test_running_out_of_memory_does_not_hand_the_choice_to_another_copy():
    def score(model):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        load_state(nets.Plain, contents_of(layouts.timm_script(1)), 1, None, score)
