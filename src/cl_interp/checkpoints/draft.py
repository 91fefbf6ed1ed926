"""A first study file, from what the checkpoints reveal. Each guess is marked for checking."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsorted
from torch import Tensor

from cl_interp.checkpoints.contents import Contents
from cl_interp.checkpoints.heads import SavedHead, saved_heads
from cl_interp.checkpoints.hugging_face import model_of
from cl_interp.checkpoints.names import count_prefixes, is_head_or_copy, sounds_like_copy, under

_RESNETS = {
    (2, 2, 2, 2, False): "resnet18",
    (3, 4, 6, 3, False): "resnet34",
    (3, 4, 6, 3, True): "resnet50",
    (3, 4, 23, 3, True): "resnet101",
}

_VIT_PART = re.compile(
    r"(cls_token|pos_embed|patch_embed\.proj|norm|blocks\.\d+\.(norm[12]|attn\.(qkv|proj)|mlp\.fc[12]))"
    r"(\.weight|\.bias)?"
)
_RESNET_PART = re.compile(r"(layer\d\.\d+\.)?(conv\d|bn\d|downsample\.\d)\.\w+")
_GUESSED_VIT = "# the tensors are named as in timm's ViT"
_OFFER_NORMALISATION = [
    "# Set these as in testing. Without them, a timm or Hugging Face model's own are used.",
    "# mean = [0.5, 0.5, 0.5]",
    "# std = [0.5, 0.5, 0.5]",
]
_ASK_NORMALISATION = [
    "# Fill these in as in testing. ViTs of this shape differ: timm's own use 0.5 and 0.5, and "
    "DeiT,",
    "# DINO and MAE use [0.485, 0.456, 0.406] and [0.229, 0.224, 0.225].",
    "mean = []",
    "std = []",
]


def likely_head(tensors: Mapping[str, Tensor]) -> SavedHead | None:
    """The layer that names and nesting suggest is the head. Only running the model can confirm."""
    widths = {tensor.shape[1] for tensor in tensors.values() if tensor.ndim == 2}
    heads = [head for width in widths for head in saved_heads(tensors, width, "")]

    def rank(head: SavedHead) -> tuple[bool, int]:
        named = re.search("head|classif", head.name) is not None
        return named, -head.name.count(".")

    return max(natsorted(heads, key=lambda head: head.name, reverse=True), key=rank, default=None)


def draft(
    paths: Sequence[Path], last: Contents, outputs: Sequence[int | None], folder: Path
) -> str:
    """A study file in `folder` for `paths`, whose heads have `outputs` rows."""
    order = _class_order(last.values)
    tasks = [[order.get(output, output) for output in task] for task in _tasks(outputs)]
    source = "from the saved class order" if order else "a guess from the heads' sizes"
    model = _model(paths[-1], last)
    lines = [
        "# A draft study file, to save in this folder. Check each line that has a comment.",
        'scenario = "class"  # or "task", or "domain"',
        f"tasks = {tasks}  # {source}: list your labels or class names in the order learned",
        "checkpoints = [",
        *(f"    {_text(_seen_from(folder, path))}," for path in paths),
        "]",
        "# expected_accuracy = [0.9, 0.8]  # as logged on each task just learned: checks the model",
        "",
        "[model]",
        *model,
        '# outputs = "labels"  # if output j is label j, and not the j-th class in `tasks`',
        "",
        "[data]",
        'source = "path/to/data"  # a hub name, a folder of parquet files, or image folders',
        *(_ASK_NORMALISATION if model[0].endswith(_GUESSED_VIT) else _OFFER_NORMALISATION),
        "# size = 224",
    ]
    return "\n".join(lines) + "\n"


def _tasks(outputs: Sequence[int | None]) -> list[list[int]]:
    """Each task's outputs: those that its head added, or an equal share of a fixed head."""
    ends = [0, *(rows or 0 for rows in outputs)]
    if not all(a < b for a, b in pairwise(ends)):
        share = max(ends[-1] // len(outputs), 1) if ends[-1] else 2
        ends = [share * task for task in range(len(ends))]
    return [list(range(a, b)) for a, b in pairwise(ends)]


def _class_order(values: Mapping[str, Any]) -> dict[int, int]:
    """The label of each output. Mammoth saves the inverse: the output of each label."""
    order = values.get("args.class_order")
    applied = values.get("args.permute_classes", True)
    if (
        not applied
        or not isinstance(order, list | np.ndarray)
        or np.asarray(order).dtype.kind != "i"
    ):
        return {}
    return {int(output): label for label, output in enumerate(np.ravel(order))}


def _model(path: Path, contents: Contents) -> list[str]:
    if model_of(path) is not None:
        return ["# The folders say how to build the model."]
    if isinstance(arch := contents.values.get("arch"), str):
        return [f"timm = {_text(arch)}  # as saved in the file"]
    factory = 'factory = "nets.py:build"  # your function or class that returns the network'
    guess = _vit(_below(contents, "patch_embed.proj.weight")) or _resnet(
        _below(contents, "layer4.0.downsample.0.weight")
    )
    if guess:
        return [*guess, f"# or: {factory}"]
    return [factory, '# or: timm = "NAME", with args = { ... } as you passed them to create_model']


def _below(contents: Contents, landmark: str) -> dict[str, Tensor]:
    """The tensors of the network that has a tensor named `landmark`."""
    prefixes = count_prefixes([landmark], contents.tensors)
    if not prefixes:
        return {}
    start = min(prefixes, key=lambda prefix: (sounds_like_copy(prefix), len(prefix)))
    own = {
        x: t
        for x, t in contents.tensors.items()
        if contents.container_of(x) == contents.container_of(start)
    }
    return under(own, start)


def _vit(tensors: Mapping[str, Tensor]) -> list[str]:
    landmarks = {"pos_embed", "cls_token", "blocks.0.mlp.fc1.weight"}
    if not landmarks <= tensors.keys() or not _holds_only(tensors, _VIT_PART):
        return []
    width, channels, patch = tensors["patch_embed.proj.weight"].shape[:3]
    args = {
        "img_size": patch * math.isqrt(tensors["pos_embed"].shape[1]),
        "patch_size": patch,
        "in_chans": channels,
        "embed_dim": width,
        "depth": _count(tensors, "blocks."),
        "num_heads": width // 64 if width % 64 == 0 else 1,
        "mlp_ratio": len(tensors["blocks.0.mlp.fc1.weight"]) / width,
    }
    return [
        f'timm = "vit_base_patch16_224"  {_GUESSED_VIT}',
        "# Weights do not reveal num_heads, and a wrong value loads without complaint.",
        f"args = {{ {', '.join(f'{key} = {value}' for key, value in args.items())} }}",
    ]


def _resnet(tensors: Mapping[str, Tensor]) -> list[str]:
    stages = (_count(tensors, f"layer{stage}.") for stage in range(1, 5))
    name = _RESNETS.get((*stages, "layer1.0.conv3.weight" in tensors))  # type: ignore[arg-type]
    if (
        name is None
        or not _holds_only(tensors, _RESNET_PART)
        or "conv1.weight" not in tensors
        or tensors["conv1.weight"].shape != (64, 3, 7, 7)
    ):
        return []
    return [f"timm = \"{name}\"  # the tensors are named as in timm's and torchvision's ResNet"]


def _holds_only(tensors: Mapping[str, Tensor], part: re.Pattern[str]) -> bool:
    """Whether a stock model would leave over nothing but heads and copies."""
    return all(part.fullmatch(x) or is_head_or_copy(x) for x in tensors)


def _seen_from(folder: Path, path: Path) -> str:
    return (path if path.is_absolute() else Path(os.path.relpath(path, folder))).as_posix()


def _count(tensors: Mapping[str, Tensor], start: str) -> int:
    return len({name.split(".")[1] for name in tensors if name.startswith(start)})


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
