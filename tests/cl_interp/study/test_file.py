import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from cl_interp.errors import InputError
from cl_interp.study.file import read_study
from tests.cl_interp.data.digits import LABELS, NAMES, PIXELS, encode, write_parquet, write_study

CLEAN = """\
scenario = "class"
tasks = [[4, 2], [7, 6]]
checkpoints = "runs/task*.pt"
sites = ["blocks.0"]

[model]
timm = "resnet18"
outputs = "labels"

[data]
source = "DIGITS"
mean = [0.3, 0.3, 0.3]
std = [0.4, 0.4, 0.4]
samples_per_task = 20
"""


@pytest.fixture
def typed(tmp_path, digits):
    folder = tmp_path / "mes études [2]"
    (folder / "runs").mkdir(parents=True)
    for task in range(2):
        (folder / f"runs/task{task}.pt").write_text(str(task))

    def write(old="", new=""):
        assert old in CLEAN
        text = CLEAN.replace(old, new, 1 if old != "\n" else -1).replace("DIGITS", str(digits))
        (folder / "study.toml").write_bytes(text.encode(errors="surrogateescape"))
        return folder / "study.toml"

    return write


def meaning(study):
    keys = [study.examples(task, "train").key(range(20)) for task in range(2)]
    recipes = [study.checkpoint(task).recipe() for task in range(2)]
    return study.layout, list(study.sites), keys, recipes


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "\ufeff"),
        ("\n", "\r\n"),
        ("[4, 2]", '["FOUR", " Two"]'),
        ("[4, 2]", '["4", "2"]'),
        ('"class"', '"Class "'),
        ('"labels"', '"Labels"'),
        ('"runs/task*.pt"', r"'.\runs\task*.pt'"),
        ('"runs/task*.pt"', '["runs/task0.pt", "runs/task1.pt"]'),
        ('["blocks.0"]', '"blocks.0"'),
        ("= 20", '= "20"'),
        ("= 20", "= 2e1"),
    ],
)
def test_a_file_as_people_type_it_means_the_same(typed, old, new):
    assert meaning(read_study(typed())) == meaning(read_study(typed(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scenario", "senario", "Unknown key `senario`. Did you mean 'scenario'"),
        ("mean", "means", r"`means` in \[data\]. Did you mean 'mean'"),
        ("[data]", "[dataset]", "Did you mean 'data'"),
        ("= 20", "= 20\nseed = 1", "top of the file"),
        ("sites", 'head = "fc"\nsites', r"under \[model\]"),
        ('scenario = "class"', "", "`scenario` is missing"),
        ('"class"', '"clas"', "Did you mean 'class'"),
        ('"class"', "“class”", "line 1.*straight quotes"),
        ("", "# \udce9\n", "UTF-8"),
        ("runs/task", r"runs\task", "`checkpoints`.*paths with /"),
        ("[[4, 2], [7, 6]]", "[4, 2]", r"`tasks`.*\[\[0, 1\]"),
        ("[4, 2]", "[true, 2]", "`tasks`"),
        ("[4, 2]", "[]", "Task 0 has no classes"),
        ("[4, 2]", '["fuor", 2]', "Unknown class 'fuor'. Did you mean 'four'"),
        ("[4, 2]", "[10, 2]", "Unknown class 10.*0 to 9"),
        ("[4, 2]", "[7, 2]", "7 is listed twice"),
        ("[4, 2]", "[4], [2]", "2 checkpoints for 3 tasks"),
        ("[[4, 2], [7, 6]]", "1000000000", "1 to 200 tasks"),
        ("= 20", "= 0", "`samples_per_task`.*above 0"),
        ("= 20", "= 1", "fewer than task 0's classes"),
        ("std = [0.4, 0.4, 0.4]", "", "both `mean` and `std`"),
        ("[0.4, 0.4, 0.4]", "[0.4, 0, 0.4]", "above 0"),
        ("[0.4, 0.4, 0.4]", "[0.4, nan, 0.4]", "`std`"),
        ("[0.4, 0.4, 0.4]", "[0.4, 0.4]", "2 values.*3 channel"),
        ("= 20", "= 20\nsize = 100000", "`size`.*4096"),
        ("= 20", '= 20\nlabel = "lable"', "Did you mean 'label'"),
        ("= 20", '= 20\nimage = "label"', "`image` is 'label', which holds"),
        ("= 20", '= 20\ntest_split = "tset"', "Did you mean 'test'"),
        ("DIGITS", "runs/nothing", "does not exist"),
        ("DIGITS", "runs/task0.pt", "cannot be read"),
        ('timm = "resnet18"', "", "how to build the network"),
        ("timm", 'hf = "x"\ntimm', "only one of"),
        ('timm = "resnet18"', 'factory = "nets.py:f"', "no file.*nets.py"),
        ("sites", "expected_accuracy = [85, 170]\nsites", "170"),
        ("= 20", '= 20\n[replay]\nindices = "none.json"', "none.json cannot be read"),
        ("= 20", "= 20\n[replay]\nindices = [400]", "row 400.*400 rows"),
        ("= 20", "= 20\n[replay]\nindices = [0]", "row 0 belongs to no task"),
        ("= 20", "= 20\n[replay]\nindices = [-1]", "JSON list of rows"),
    ],
)
def test_a_mistake_is_named_with_its_file(typed, old, new, message):
    with pytest.raises(InputError, match=f"study.toml: .*{message}"):
        read_study(typed(old, new))


def test_an_unknown_timm_model_gets_a_suggestion(tmp_path, digits):
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        read_study(write_study(tmp_path, digits, model={"timm": "resnet_18"}))


def test_reading_imports_no_model_library(typed):
    code = (
        "import sys, cl_interp; cl_interp.read_study(sys.argv[1]).checkpoint(0).recipe(); "
        "print({'timm', 'transformers', 'torchvision'} & sys.modules.keys())"
    )
    study = typed()
    environment = {"HF_DATASETS_CACHE": str(study.parent.parent / "cache")}
    command = [sys.executable, "-c", code, study]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.stdout == "set()\n", done.stderr


def test_settings_reach_the_study(tmp_path, digits):
    (tmp_path / "mine.py").write_text("class Mine:\n name = 'mine'")
    settings = {"tokens": 4, "latents": 64, "check": False, "pairs": [[0, 1]], "seed": 3}
    model = {"timm": "resnet18", "head": "fc", "outputs": [0, 4, 8, 12]}
    path = write_study(tmp_path, digits, (), model, analyses=["ftle", "mine.py:Mine"], **settings)
    study = read_study(path)
    assert {name: getattr(study, name) for name in settings} == settings
    assert (study.analyses[0], study.analyses[1].name, study.head) == ("ftle", "mine", "fc")
    assert study.layout.columns(1).tolist() == [8, 12]
    assert study.class_names == dict(enumerate(NAMES))
    assert study.preprocessing == (
        "Images were read as RGB, resized (size 224×224, crop_pct 0.95, bicubic), scaled to 0–1 "
        "and normalised with mean [0.485, 0.456, 0.406] and std [0.229, 0.224, 0.225] (by timm's "
        "transform for resnet18). Test examples are from the 'test' split."
    )


@pytest.mark.parametrize(
    ("given", "fractions"),
    [([0.9, 1], [0.9, 1]), ([[90], [0.5, 80]], [[0.9], [0.005, 0.8]]), (["1%", "1 %"], [0.01] * 2)],
)
def test_logged_accuracies_may_be_percentages(tmp_path, digits, given, fractions):
    study = read_study(write_study(tmp_path, digits, expected_accuracy=given))
    assert study.expected_accuracy == fractions


@pytest.mark.parametrize("per_boundary", [False, True])
def test_a_cap_is_seeded_and_keeps_the_replayed_rows(tmp_path, digits, per_boundary):
    rows = np.flatnonzero(LABELS["train"] == 1)[-3:].tolist()
    (tmp_path / "buffer.json").write_text(json.dumps([rows] if per_boundary else rows), "utf-8-sig")

    def ids(seed):
        replay = {"indices": "buffer.json"}
        data = {"samples_per_task": 10}
        study = read_study(write_study(tmp_path, digits, data, seed=seed, replay=replay))
        assert study.replayed[1] == rows
        assert study.examples(0, "train").uncapped == (LABELS["train"] < 2).sum()
        assert len(study.examples(0, "test")) == (LABELS["test"] < 2).sum()
        return study.examples(0, "train").ids.tolist()

    assert ids(0) == ids(0) == sorted(ids(0)) != ids(1)
    assert set(rows) < set(ids(0))
    assert np.bincount(LABELS["train"][ids(0)]).tolist() == [5, 5]


def write_split(folder, split, **columns):
    images = [encode(x) for x in PIXELS["train"][: len(next(iter(columns.values())))]]
    write_parquet(folder / f"data/{split}.parquet", pixels=images, **columns)


def test_without_test_labels_a_share_of_each_class_is_held_out(tmp_path):
    write_split(tmp_path, "train", label=[0] * 10 + [1] * 20)
    write_split(tmp_path, "test", label=[-1] * 5)
    study = read_study(write_study(tmp_path, "data", tasks=1))
    train, test = (study.examples(0, split) for split in ("train", "test"))
    assert sorted([*train.ids.tolist(), *test.ids.tolist()]) == list(range(30))
    assert test.read(range(len(test))).labels.tolist() == [0, 0, 1, 1, 1, 1]
    assert "20% of each class" in study.preprocessing


def test_a_class_without_rows_is_an_error(tmp_path):
    write_split(tmp_path, "train", label=["cat", "dog"])
    write_split(tmp_path, "test", label=["cat"])
    with pytest.raises(InputError, match="'dog' of task 0 has no test rows"):
        read_study(write_study(tmp_path, "data", tasks=1))


def test_columns_and_domains_by_name(tmp_path):
    for split in ("train", "validation"):
        write_split(tmp_path, split, pet=["dog", "cat"] * 3, style=[*"aabbcc"])
    data = {"domain": "style", "domains": ["C", ["a", "b"]]}
    with pytest.raises(InputError, match="Set `label`"):
        read_study(write_study(tmp_path, "data", data, scenario="domain", tasks=None))
    data["label"] = "pet"
    study = read_study(write_study(tmp_path, "data", data, scenario="domain", tasks=None))
    assert [study.examples(t, "test").ids.tolist() for t in range(2)] == [[4, 5], [0, 1, 2, 3]]
    assert study.layout.names == {0: "cat", 1: "dog"}


def test_domains_made_by_a_transform(tmp_path, digits):
    code = "import torch\ndef turn(x, task):\n return x.rot90(task, (1, 2)) + torch.rand(()) / 1e3"
    (tmp_path / "domains.py").write_text(code)
    data = {"transform": "domains.py:turn", "mean": 0.5, "std": 0.5}
    study = read_study(write_study(tmp_path, digits, data, scenario="domain", tasks=2))
    state, turned = torch.get_rng_state(), study.examples(1, "test")
    expected = torch.tensor(np.rot90(PIXELS["test"][3]).copy()) / 127.5 - 1
    torch.testing.assert_close(turned.read([3]).inputs[0, 0], expected, atol=2e-3, rtol=0)
    assert torch.equal(turned.read([3]).inputs[0], turned.read([0, 3]).inputs[1])
    assert torch.equal(state, torch.get_rng_state())
    assert turned.key([3]) is None
