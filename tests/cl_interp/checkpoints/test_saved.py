import argparse
import datetime
import pickle
import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch

import cl_interp
from cl_interp.checkpoints.contents import read_contents
from cl_interp.errors import InputError
from cl_interp.study.file import read_study
from tests.cl_interp.checkpoints import layouts, nets
from tests.cl_interp.checkpoints.layouts import plain, save_run, under


def load(study, task=0, score=lambda model: 0.0):
    return read_study(study).checkpoint(task).load(score)


class WritesAFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(
    ("zipped", "why"), [(True, "holds a pickled.*open"), (False, ".*(torch 1.6|pickled.*open)")]
)
def test_a_checkpoint_never_runs_code(tmp_path, zipped, why):
    saved = {"model": plain(0), "buffer": WritesAFile(tmp_path / "ran")}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=rf"a\.pt {why}.*state_dict\(\)"):
        read_contents(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torch.save(nets.Plain(), path),
        lambda path: path.write_bytes(pickle.dumps(plain(0))),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
        lambda path: (torch.save(plain(0), path), path.write_bytes(path.read_bytes()[:999])),
        lambda path: torch.save({"epoch": 3}, path),
        lambda path: torch.save(torch.ones(3), path),
    ],
)
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_what_cannot_be_loaded_says_how_to_save(tmp_path, write, name):
    write(tmp_path / name)
    with pytest.raises(InputError, match=rf"{name}.*state_dict\(\)"):
        read_contents(tmp_path / name)


def test_harmless_values_load_and_stay_unregistered(tmp_path):
    values = [np.float64(1), np.int32(2), np.bool_(True), np.str_("a"), np.arange(3), range(2), {1}]
    saved = {"net": plain(0), "args": argparse.Namespace(values=values, folder=tmp_path)}
    torch.save(saved, tmp_path / "a.pt")
    allowed = set(torch.serialization.get_safe_globals())
    contents = read_contents(tmp_path / "a.pt")
    np.testing.assert_equal(contents.values["args.values"], values)
    torch.testing.assert_close(contents.tensors, under("net.", plain(0)))
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("factory", ["DER", "Plain"])
def test_one_branch_of_a_widening_backbone_is_refused(tmp_path, digits, factory):
    def der(task):
        state = under("fc.", layouts.junk(layouts.SEEN[task], nets.WIDTH * (task + 1)))
        for t in range(task + 1):
            state |= under(f"convnets.{t}.", layouts.body(t) | under("fc.", layouts.junk(10)))
        return {"model_state_dict": state}

    study = save_run(tmp_path, digits, der, factory=factory)
    with pytest.raises(InputError, match=r"`task` parameter"):
        cl_interp.record(study, out=tmp_path / "out")


def with_factory(tmp_path, digits, code):
    (tmp_path / "mine.py").write_text(f"import random, numpy, torch\nfrom nets import *\n{code}")
    study = save_run(tmp_path, digits)
    study.write_text(study.read_text().replace("nets.py:Plain", "mine.py:build"))
    return study


def test_loading_leaves_the_random_generators_alone(tmp_path, digits):
    code = "def build():\n random.seed(5); numpy.random.rand(); return Plain()"
    study = with_factory(tmp_path, digits, code)

    def states():
        # The type checker draws from Python's generator too, so compare what seeding would reset.
        return random.getstate()[2], np.random.get_state()[1:3], torch.get_rng_state().tolist()

    random.seed(0)
    random.gauss()
    before = states()
    load(study)
    np.testing.assert_equal(states(), before)


def test_a_random_tensor_that_was_never_saved_is_refused(tmp_path, digits):
    code = """
class build(Plain):
    def __init__(self):
        super().__init__()
        self.projection = torch.randn(48, 48)
    def forward(self, x):
        return self.fc(self.features(x) @ self.projection)
"""
    with pytest.raises(InputError, match="projection at random"):
        cl_interp.record(with_factory(tmp_path, digits, code), out=tmp_path / "out")


def test_an_unused_random_tensor_is_only_noted(tmp_path, digits):
    code = "def build():\n model = Plain(); model.example = torch.randn(3); return model"
    assert "example at random" in load(with_factory(tmp_path, digits, code)).notes[0]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def build():\n return 1 / 0", r"mine\.py, line 4: ZeroDivisionError"),
        ("def build(classes):\n pass", "classes"),
        ("def build():\n pass", "returned a NoneType"),
        ("build = Plain()", "function or a class"),
        ("def biuld():\n pass", "Did you mean 'biuld'"),
        ("import no_such_library", "no_such_library"),
        ("def build(:", "SyntaxError"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_a_failing_factory_names_its_cause(tmp_path, digits, code, message):
    with pytest.raises(InputError, match=message):
        load(with_factory(tmp_path, digits, code))


def test_the_initial_checkpoint_is_task_minus_one(tmp_path, digits):
    code = "def build(task):\n model = Plain(); model.task = task; return model"
    study = with_factory(tmp_path, digits, code)
    torch.save(plain(0), tmp_path / "start.pt")
    study.write_text('initial = "start.pt"\n' + study.read_text())
    assert [load(study, task).model.task for task in (-1, 0, 2)] == [-1, 0, 2]


def test_the_recipe_follows_every_input_without_running_the_factory(tmp_path, digits):
    study = with_factory(tmp_path, digits, "raise RuntimeError")

    def recipe():
        return read_study(study).checkpoint(0).recipe()

    recipes = [recipe()]
    torch.save(plain(2), tmp_path / "1.pt")
    assert recipe() == recipes[0]
    torch.save(plain(1), tmp_path / "0.pt")
    recipes.append(recipe())
    (tmp_path / "mine.py").write_text("raise KeyError")
    recipes.append(recipe())
    for line in ("args = { classes = 3 }", 'prefix = "net."'):
        study.write_text(study.read_text().replace("[model]", f"[model]\n{line}"))
        recipes.append(recipe())
    assert len(set(recipes)) == 5


def test_ordinary_values_beside_the_weights_do_not_make_a_file_damaged(tmp_path):
    extras = {
        "history": defaultdict(list, loss=[0.5]),
        "recent": deque([1, 2], maxlen=5),
        "when": datetime.datetime.now(datetime.UTC),
        "arrays": [np.array([]), np.array(["a", 1], dtype=object)],
    }
    torch.save({"model": plain(0), **extras}, tmp_path / "a.pt")
    contents = read_contents(tmp_path / "a.pt")
    assert torch.equal(contents.tensors["model.fc.weight"], plain(0)["fc.weight"])
    assert contents.values["history.loss"] == [0.5] and contents.values["recent"] == [1, 2]
    torch.save(plain(0), tmp_path / "b.pt", pickle_protocol=5)
    with pytest.raises(InputError, match="`pickle_protocol` 4 or 5"):
        read_contents(tmp_path / "b.pt")
