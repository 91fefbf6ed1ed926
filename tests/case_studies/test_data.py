import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from case_studies.data import DIGITS, Data, load
from cl_interp import InputError


def test_superclasses_line_up_across_tasks_and_images_keep_their_labels(tmp_path):
    fine = np.tile(np.arange(6), 4)
    images = [
        Image.new("RGB", (5, 7), (40 * int(label), int(label), 9 * int(label))) for label in fine
    ]
    table = {"img": images, "fine_label": fine + 10, "coarse_label": fine // 3}
    for split in ("train", "test"):
        datasets.Dataset.from_dict(table).to_parquet(tmp_path / f"{split}.parquet")
    loaded = load(Data(str(tmp_path), train=3, size=4))
    tasks = loaded.split(3, 2)
    assert [task.classes for task in tasks] == [[0, 3], [1, 4], [2, 5]]
    assert (len(tasks[0].train), len(tasks[0].test), loaded.shape) == (6, 8, (3, 4, 4))
    inputs, labels = loaded.test.tensors
    expected = (labels - 2.5) / np.std(range(6))
    torch.testing.assert_close(inputs[:, 0, 0, 0], expected.float())


def test_too_few_classes_are_refused():
    with pytest.raises(InputError, match="needs 50 classes"):
        load(Data(DIGITS, 2, 2, size=8)).split(5, 10)
