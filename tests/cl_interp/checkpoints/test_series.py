from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cl_interp.checkpoints.series import find_series, in_order
from cl_interp.errors import InputError


def series(folder, names, pattern, count, initial=None):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).touch()
    found = find_series(pattern, folder, count, initial and folder / initial)
    return [path.relative_to(folder).as_posix() for path in found]


@given(st.integers(0, 98), st.permutations(range(12)))
def test_the_task_number_decides_from_any_start(start, accuracies):
    paths = [Path(f"run7/acc{7 * a}_task{start + t}.pt") for t, a in enumerate(accuracies)]
    assert in_order(sorted(paths)) == paths


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["t9/last.ckpt", "t10/last.ckpt"], "*/last.ckpt"),
        (["step50.pt", "step100.pt"], "*.pt"),
        (["a [1]/é 1.pt", "a [1]/é 2.pt"], "a [1]/*.pt"),
        (["t1.pt", "t2.pt"], "t[0-9].pt"),
        (["t1.pt", "t2.pt"], ["t*.pt"]),
        (["t2.pt", "t1.pt"], ["t2.pt", "t1.pt"]),
    ],
)
def test_globs_and_lists(tmp_path, names, pattern):
    assert series(tmp_path / "x[y]", names, pattern, 2) == names


def test_the_initial_and_last_files_are_not_tasks(tmp_path):
    names = ["r_0.pt", "r_1.pt", "r_2.pt", "r_last.pt"]
    assert series(tmp_path, names, "r_*.pt", 2, initial="r_0.pt") == names[1:3]


@pytest.mark.parametrize(
    ("names", "given", "message"),
    [
        ([], "*.pt", "--savecheck task.*--save-models.*state_dict"),
        (["0.pt", "1.pt", "2.pt"], "*.pt", "3 checkpoints for 2 tasks.*2.pt"),
        (["best.pt", "task0.pt"], "*.pt", "do not number the tasks"),
        (["task0.pt"], ["task0.pt", "tsak0.pt"], "tsak0.pt does not exist.*'task0.pt'"),
    ],
)
def test_refusals(tmp_path, names, given, message):
    with pytest.raises(InputError, match=message):
        series(tmp_path, names, given, 2)
