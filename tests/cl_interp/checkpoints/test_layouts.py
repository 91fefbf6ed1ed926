import numpy as np
import pytest

import cl_interp
from tests.cl_interp.checkpoints.layouts import LAYOUTS, accuracy, save_run

CASES = [
    pytest.param(layout, factory, args, id=f"{layout}-{factory}-{args}")
    for layout, (_, _, classes) in LAYOUTS.items()
    for factory, args in classes
]


def test_the_run_learns_and_forgets():
    matrix = accuracy()
    assert min(matrix[task][task] for task in range(3)) > 0.6
    assert matrix[2][0] < matrix[0][0] - 0.1


@pytest.mark.parametrize(("layout", "factory", "args"), CASES)
def test_every_layout_gives_one_accuracy_matrix(tmp_path, digits, layout, factory, args):
    name, contents, _ = LAYOUTS[layout]
    every_fourth = {"outputs": list(range(0, 40, 4))} if layout == "pycil pass" else {}
    study = save_run(tmp_path, digits, contents, name, factory, args=args, **every_fourth)
    found = cl_interp.record(study, out=tmp_path / "out").accuracy()
    np.testing.assert_allclose(np.array(found, float), np.array(accuracy(), float), atol=1e-6)
