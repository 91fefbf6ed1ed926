"""The demo: a small ViT learns scikit-learn's digits two at a time, and forgets them."""

import io
import json
import tomllib
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.utils.data import Subset, TensorDataset

from cl_interp.pipeline import run
from cl_interp.result import Result
from cl_interp.result_files.saved import MAIN_FILES
from cl_interp.store.folder import Folder
from cl_interp.study.study import Task
from cl_interp.training import Replay, Schedule, train

STUDY_FILE = """\
scenario = "class"
tasks = [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
checkpoints = "checkpoints/task_*.safetensors"

[model]
timm = "vit_tiny_patch16_224"
args = { img_size = 8, patch_size = 4, in_chans = 1, embed_dim = 48, depth = 2, num_classes = 10 }

[data]
source = "data"
mean = [0.3]
std = [0.4]

[replay]
indices = "replay.json"
"""
STUDY = tomllib.loads(STUDY_FILE)
_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_SCHEDULE = Schedule(epochs=15, batch_size=32, learning_rate=2e-3)


def run_demo(out: str | Path) -> Result:
    """Leave data, checkpoints and a study file in `out`, as a user would have them, and run it."""
    folder, digits = Folder(out), load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    rows = train_test_split(
        np.arange(len(pixels)), test_size=1 / 3, random_state=0, stratify=digits.target
    )
    splits = {
        name: (pixels[x], digits.target[x]) for name, x in zip(("train", "test"), rows, strict=True)
    }
    files = {f"data/{name}.parquet": _parquet(*split) for name, split in splits.items()}
    folder.require_free([*MAIN_FILES, *files, "replay.json", "study.toml"])
    with folder.locked():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = timm.create_model(STUDY["model"]["timm"], **STUDY["model"]["args"])
        sets = [_tensors(*split) for split in splits.values()]
        tasks = [Task(_subset(sets[0], x), _subset(sets[1], x), x) for x in STUDY["tasks"]]
        trained = train(
            model,
            tasks,
            scenario="class",
            method=Replay(2),
            schedule=_SCHEDULE,
            out=folder.path / "checkpoints",
        )
        for name, content in (files | {"replay.json": json.dumps(trained.replay).encode()}).items():
            folder.write(name, content)
        if not (folder.path / "study.toml").exists():  # it is the user's to edit
            folder.write("study.toml", STUDY_FILE)
        return run(folder.path / "study.toml", folder.path)


def _parquet(images: np.ndarray, labels: np.ndarray) -> bytes:
    columns = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=_NAMES))
    rows = {"image": [Image.fromarray(image) for image in images], "label": labels}
    pyarrow.parquet.write_table(
        datasets.Dataset.from_dict(rows, columns).data.table, file := io.BytesIO()
    )
    return file.getvalue()


def _tensors(images: np.ndarray, labels: np.ndarray) -> TensorDataset:
    (mean,), (std,) = STUDY["data"]["mean"], STUDY["data"]["std"]
    return TensorDataset((torch.tensor(images)[:, None] / 255 - mean) / std, torch.tensor(labels))


def _subset(whole: TensorDataset, classes: list[int]) -> Subset:
    return Subset(whole, np.flatnonzero(np.isin(whole.tensors[1], classes)).tolist())
