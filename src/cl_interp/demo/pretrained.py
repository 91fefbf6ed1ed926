"""The demo with real concepts: an ImageNet ResNet learns two tasks of CIFAR-100's superclasses.

It is never told the five classes within each superclass, but its features find them.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import timm
import tomli_w
import torch
from safetensors.torch import save_file

from cl_interp.errors import InputError
from cl_interp.pipeline import run
from cl_interp.result import Result
from cl_interp.result_files.saved import MAIN_FILES
from cl_interp.store.folder import Folder
from cl_interp.study.file import read_study
from cl_interp.training import Schedule, train

MODEL, SOURCE = "resnet18.a1_in1k", "uoft-cs/cifar100"
TASKS = [[2, 8, 9, 18], [3, 5, 6, 7]]
"""Flowers, large carnivores, buildings and vehicles; then containers, devices, furniture and
insects."""
_SCHEDULE = Schedule(epochs=2, batch_size=32, learning_rate=3e-2)


def run_pretrained_demo(out: str | Path, data: str | None = None) -> Result:
    """Leave checkpoints and a study file in `out`, and run it. `data` is a copy of CIFAR-100."""
    folder, source = Folder(out), data or SOURCE
    study: dict[str, Any] = {
        "scenario": "task",
        "tasks": TASKS,
        "checkpoints": "checkpoints/task_*.safetensors",
        "model": {"timm": MODEL},
        "data": {
            "source": str(Path(source).resolve()) if Path(source).exists() else source,
            "label": "coarse_label",
            "size": 96,
            "samples_per_task": 2400,
            "test_samples_per_task": 800,
        },
    }
    folder.require_free([*MAIN_FILES, "study.toml"])
    with folder.locked(), TemporaryDirectory() as scratch:
        model = _model()
        # The study file says how to read the images, and until it is trained the model stands in.
        names = [f"{task}.safetensors" for task in range(len(TASKS))]
        for name in names:
            save_file(model.state_dict(), Path(scratch, name))
        (draft := Path(scratch, "study.toml")).write_text(
            tomli_w.dumps(study | {"checkpoints": names}), "utf-8"
        )
        tasks = read_study(draft).tasks
        train(model, tasks, scenario="task", schedule=_SCHEDULE, out=folder.path / "checkpoints")
        if not (folder.path / "study.toml").exists():  # it is the user's to edit
            folder.write("study.toml", tomli_w.dumps(study))
        return run(folder.path / "study.toml", folder.path)


def _model() -> torch.nn.Module:
    """The published weights under a new head. Only the last stage and the head are trained."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        try:
            model = timm.create_model(MODEL, pretrained=True, num_classes=sum(map(len, TASKS)))
        except OSError as error:
            raise InputError(
                f"timm/{MODEL} could not be downloaded ({error!s:.120}). Without --pretrained, "
                "the demo needs no network."
            ) from error
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.startswith(("layer4.", "fc.")))
    return model
