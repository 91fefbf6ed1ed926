"""What a Mammoth checkpoint says of its run, for the draft of a study file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cl_interp.checkpoints.contents import Contents
from cl_interp.checkpoints.method_state import saved_buffer

_BACKBONES = {
    "resnet18": "backbone.ResNetBlock:resnet18",
    "reduced-resnet18": "backbone.ResNetBlock:reduced_resnet18",
    "preact-resnet18": "backbone.ResNetBlock:preact_resnet18",
    "resnet34": "backbone.ResNetBlock:resnet34",
    "resnet32": "backbone.ResNet32:resnet32",
    "resnet50": "backbone.ResNetBottleneck:resnet50",
    "mnistmlp": "backbone.MNISTMLP:mnistmlp",
    "vit": "backbone.vit:vit_backbone",
}
_BACKBONE_ARGS = ("num_classes", "num_filters", "depth", "mlp_hidden_size")


@dataclass(frozen=True)
class Benchmark:
    """One of Mammoth's data sets, in its default configuration."""

    classes_per_task: int
    source: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None


_BENCHMARKS = {
    "seq-mnist": Benchmark(2, "ylecun/mnist", [0.0], [1.0]),
    "seq-cifar10": Benchmark(
        2, "uoft-cs/cifar10", [0.4914, 0.4822, 0.4465], [0.247, 0.2435, 0.2615]
    ),
    "seq-cifar100": Benchmark(
        10, "uoft-cs/cifar100", [0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]
    ),
    "seq-tinyimg": Benchmark(20, None, [0.4802, 0.448, 0.3975], [0.277, 0.2691, 0.2821]),
    "seq-cifar100-224": Benchmark(10, "uoft-cs/cifar100"),
    "seq-imagenet-r": Benchmark(20),
    "seq-cub200": Benchmark(20),
}


def benchmark(contents: Contents) -> Benchmark | None:
    """The run's data set, if it is a known one that no `--dataset_config` has changed."""
    if contents.values.get("args.dataset_config") not in (None, "default"):
        return None
    return _BENCHMARKS.get(_argument(contents, "dataset"))


def classes_seen(contents: Contents) -> int | None:
    """How many outputs had been trained, by the method's own list of them or by its buffer."""
    buffer = saved_buffer(contents)
    for targets in (
        contents.tensors.get("model.classes_so_far"),
        buffer[1] if buffer else contents.tensors.get("buffer.labels"),
    ):
        if targets is not None and len(targets):
            return int(targets.max()) + 1
    return None


def class_order(contents: Contents) -> dict[int, int]:
    """The label of each output. Mammoth saves the inverse: the output of each label."""
    order = contents.values.get("args.class_order")
    if (
        not contents.values.get("args.permute_classes", True)
        or not isinstance(order, list | np.ndarray)
        or np.asarray(order).dtype.kind != "i"
    ):
        return {}
    return {int(output): label for label, output in enumerate(np.ravel(order))}


def logged_accuracy(contents: Contents, tasks: int) -> list[list[float]] | None:
    """The Class-IL matrix, from 0 to 1, unless it was measured on a validation split."""
    values = contents.values
    saved: Any = values.get("results.0") or (values.get("results") or [None])[0]
    if values.get("args.validation") or not isinstance(saved, list) or len(saved) != tasks:
        return None
    try:
        return [[round(float(x) / 100, 5) for x in row[: i + 1]] for i, row in enumerate(saved)]
    except (TypeError, ValueError):
        return None


def backbone(contents: Contents) -> tuple[str, dict[str, int]] | None:
    """The function in Mammoth's own code that builds the backbone, and its arguments."""
    if (factory := _BACKBONES.get(_argument(contents, "backbone"))) is None:
        return None
    args = {name: contents.values.get(f"args.{name}") for name in _BACKBONE_ARGS}
    return factory, {name: value for name, value in args.items() if isinstance(value, int)}


def _argument(contents: Contents, name: str) -> str:
    return str(contents.values.get(f"args.{name}")).lower().replace("_", "-")
