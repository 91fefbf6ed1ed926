"""The report on one of the controls' networks, run whole on its images, as a user would run it.

python -m benchmarks.controls.report --out out/controls [--network dinov2] [--data FOLDER]
"""

from pathlib import Path

import datasets
import typer
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import cl_interp
from benchmarks.controls import networks


def study(name: str, data: str, out: Path) -> cl_interp.Study:
    """The network's tasks and checkpoints, with default settings."""
    setting, saved = networks.SETTINGS[name], networks.prepare(name, data, out)

    def task(number: int) -> cl_interp.Task:
        splits = []
        for split in networks.SPLITS:
            rows = saved[f"{split}/label"] // networks.CLASSES == number
            images, labels = saved[f"{split}/images"][rows], saved[f"{split}/label"][rows]
            splits.append(TensorDataset(images / 255, labels))
        return cl_interp.Task(*splits)

    def checkpoint(number: int) -> nn.Module:
        backbone, head = setting.build(), nn.Linear(*saved["weight"].T.shape)
        backbone.late.load_state_dict(load_file(out / name / f"late_{number}.safetensors"))
        head.load_state_dict({key: saved[key] for key in ("weight", "bias")})
        return nn.Sequential(backbone, head)

    names = datasets.load_dataset(data, split="test").features["coarse_label"].names
    numbers = range(len(setting.tasks))
    return cl_interp.Study(
        scenario="task",
        tasks=[task(number) for number in numbers],
        checkpoints=[checkpoint(number) for number in numbers],
        class_names=[names[label].replace("_", " ") for task in setting.tasks for label in task],
    )


def main(
    out: Path = typer.Option(),  # noqa: B008
    data: str = "uoft-cs/cifar100",
    network: str = "dinov2",
) -> None:
    """Write `<out>/<network>/report/report.html`."""
    result = cl_interp.run(study(network, data, out), out / network / "report")
    print(result.sections[0].finding)


if __name__ == "__main__":
    typer.run(main)
