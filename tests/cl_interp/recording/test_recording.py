import copy
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import Tensor, nn

import cl_interp
from cl_interp import InputError, Study, Task
from cl_interp.devices import default_device
from tests.cl_interp import pictures, planted

UNEVEN = ((9, 1, 4, 0, 7, 3), (2, 8), (6, 5))


@pytest.mark.parametrize(
    ("scenario", "classes"),
    [("class", UNEVEN), ("task", UNEVEN), ("domain", ((0, 1), (2, 3), (4, 5)))],
)
def test_the_accuracy_matrix_is_a_plain_loops(scenario, classes, tmp_path):
    study = pictures.trained(pictures.convnet, scenario, classes)
    learned = [label for task in classes for label in task]
    expected = [[None] * 3 for _ in range(3)]
    for i, model in enumerate(study.checkpoints):
        for j in range(i + 1):
            among = (
                [x for task in classes[: i + 1] for x in task]
                if scenario == "class"
                else classes[j]
            )
            columns = [0, 1] if scenario == "domain" else [learned.index(x) for x in among]
            inputs, labels = study.tasks[j].test.tensors
            logits = copy.deepcopy(model).eval().to(default_device())(inputs.to(default_device()))
            predicted = torch.tensor(among)[logits.cpu()[:, columns].argmax(1)]
            expected[i][j] = (predicted == labels).sum().item() / len(labels)
    assert cl_interp.record(study, tmp_path).accuracy() == expected


def test_stored_tokens_are_the_models_at_the_same_positions_for_every_checkpoint(tmp_path):
    study = replace(pictures.trained(), sites=["blocks.0"], tokens=3, initial=pictures.vit())
    context = cl_interp.record(study, tmp_path)
    inputs = study.tasks[1].train.tensors[0]
    (places,) = context.parts(context.stored(1, "train", "blocks.0", 0), "positions")
    assert (places[:, 0] == 0).all() and places.max() == 4
    for index, model in ((-1, study.initial), (2, study.checkpoints[2])):
        whole = model.blocks[0](model._pos_embed(model.patch_embed(inputs))).detach()
        (stored,) = context.batches(index, 1, "train", "blocks.0")
        torch.testing.assert_close(
            stored, whole[torch.arange(120)[:, None], places], atol=5e-3, rtol=0
        )
        torch.testing.assert_close(
            context.mean(index, 1, "blocks.0"), whole.mean(0), atol=5e-3, rtol=0
        )


def test_a_stream_gives_each_row_once_aligned_across_checkpoints(tmp_path):
    study = planted.study(planted.damaged("shift"), tasks=planted.tasks(2500, 50))
    rows = torch.cat(list(cl_interp.Stream(cl_interp.record(study, tmp_path), [0, 1])))
    expected = torch.cat(
        [study.checkpoints[0].embed(task.train.tensors[0]) for task in study.tasks]
    )
    torch.testing.assert_close(rows[:, 0].sort(0).values, expected.sort(0).values)
    torch.testing.assert_close(rows[:, 1], rows[:, 0] + 1.5 * planted.AXES[:, 0])


class Counted(torch.utils.data.Dataset):
    def __init__(self, data):
        self.data, self.reads = data, Counter()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, row):
        self.reads[row] += 1
        image, label = self.data[row]
        return image + 0.01 * torch.randn_like(image), int(label)


def shards(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "store/shards").iterdir()}


def test_each_image_is_decoded_once_and_a_random_transform_repeats(tmp_path):
    study = pictures.trained()
    tasks = [Task(Counted(t.train), Counted(t.test), t.classes) for t in study.tasks]
    cl_interp.record(replace(study, tasks=tasks), tmp_path)
    assert {
        n for task in tasks for split in (task.train, task.test) for n in split.reads.values()
    } == {1}
    written = shards(tmp_path)
    cl_interp.record(replace(study, tasks=tasks), tmp_path)
    assert shards(tmp_path) == written


def test_recording_leaves_live_models_and_the_random_state_alone(tmp_path):
    study = copy.deepcopy(pictures.trained(pictures.convnet))
    model = study.checkpoints[0].train()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    cl_interp.record(study, tmp_path)
    assert model.training and all(weight.requires_grad for weight in model.parameters())
    assert all(torch.equal(x, model.state_dict()[name]) for name, x in state.items())
    assert torch.equal(random, torch.get_rng_state())


class Scaled(planted.Net):
    def forward(self, x):
        return super().forward(x) * SCALE[0]


SCALE = [1.0]


def test_a_change_of_behaviour_alone_is_never_served_stale(tmp_path):
    study = planted.study(Scaled())
    first = cl_interp.record(study, tmp_path).logits(1, 0, "test")
    SCALE[0] *= 2
    torch.testing.assert_close(cl_interp.record(study, tmp_path).logits(1, 0, "test"), 2 * first)


def test_a_disk_that_is_too_small_is_refused_before_recording(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"needs 0\.0019\d GB more"):
        cl_interp.record(planted.study(planted.damaged("shift")), tmp_path)


def broken(change):
    net = planted.Net()
    change(net)
    return net


def scrambled():
    return broken(lambda net: net.head.weight.data.copy_(net.head.weight.data[[0, 0, 2, 2]]))


def reordered():
    return [replace(task, classes=task.classes[::-1]) for task in planted.tasks()]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"checkpoints": [planted.Net()]}, "1 checkpoints for 2 tasks"),
        ({"sites": ["embd"]}, "no site 'embd'. Did you mean 'embed'"),
        ({"analyses": ["probe"]}, "Did you mean 'probes'"),
        ({"replay": [5, 4000]}, "row 4000 is in no task"),
        ({"pairs": [[1, 0]]}, r"pair \[1, 0\]"),
        (
            {"checkpoints": [planted.Net(), broken(lambda n: n.embed.bias.data.fill_(torch.nan))]},
            "checkpoint 1.*NaN",
        ),
        (
            {"checkpoints": [scrambled(), scrambled()]},
            "2 of 2 checkpoints are no better than chance",
        ),
        ({"tasks": reordered()}, 'outputs = "labels"'),
        (
            {"tasks": [replace(planted.tasks()[0], classes=[0, 5]), planted.tasks()[1]]},
            "has the label 1",
        ),
        ({"expected_accuracy": [0.7, 1.0]}, "says 70.0%"),
        ({"expected_accuracy": [[0.957], [0.9, None]]}, "checkpoint 1 scores .* on task 0"),
    ],
)
def test_a_mistake_stops_the_run_before_the_training_splits_and_names_its_cause(
    changes, said, tmp_path
):
    with pytest.raises(InputError, match=said):
        cl_interp.run(replace(planted.study(planted.Net()), **changes), tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 400_000


def test_logged_accuracies_that_match_let_the_run_go_on(tmp_path):
    study = pictures.trained()
    accuracy = cl_interp.record(study, tmp_path).accuracy()
    logged = [[round(x, 2) for x in row[: i + 1]] for i, row in enumerate(accuracy)]
    assert (
        cl_interp.record(replace(study, expected_accuracy=logged), tmp_path).accuracy() == accuracy
    )


def test_classes_are_read_from_the_data_when_not_given():
    tasks = [Task(task.train, task.test) for task in planted.tasks()]
    study = Study(scenario="class", tasks=tasks, checkpoints=[planted.Net] * 2)
    assert study.layout.classes == ((0, 1), (2, 3))


def test_outputs_that_fit_other_classes_far_better_stop_the_run(tmp_path):
    classes = ((0, 1, 2, 3, 4), (5, 6, 7, 8, 9))
    study = pictures.trained(pictures.convnet, "task", classes)
    order = [0, 1, 3, 4, 2, 5, 6, 8, 9, 7]
    checkpoints = copy.deepcopy(study.checkpoints)
    for task, model in enumerate(checkpoints):  # the other task's outputs never win
        model[-1].bias.data[list(classes[1 - task])] -= 100
        model[-1].weight.data, model[-1].bias.data = model[-1].weight[order], model[-1].bias[order]
    with pytest.raises(InputError, match="another matching of outputs"):
        cl_interp.record(replace(study, checkpoints=checkpoints), tmp_path)


@pytest.mark.parametrize("flatten", [Tensor.view, Tensor.reshape])
def test_a_convolutional_map_is_stored_rightly_however_the_model_flattens_it(flatten, tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(144, 10)

        def forward(self, x):
            return self.fc(flatten(self.conv(x), len(x), -1))

    net, tasks = Net(), pictures.tasks(each=10)[:1]
    study = Study(
        scenario="class", tasks=tasks, checkpoints=[net], sites=["conv"], tokens="all", check=False
    )
    context, inputs = cl_interp.record(study, tmp_path), tasks[0].test.tensors[0]
    (stored,) = context.batches(0, 0, "test", "conv")
    torch.testing.assert_close(stored, net.conv(inputs).flatten(2).mT, atol=5e-3, rtol=0)
    torch.testing.assert_close(context.logits(0, 0, "test"), net(inputs), atol=5e-3, rtol=0)
