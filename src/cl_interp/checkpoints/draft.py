"""A first study file, from what the checkpoints reveal. Each guess is marked for checking."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from natsort import natsorted
from torch import Tensor

from cl_interp.checkpoints import mammoth
from cl_interp.checkpoints.contents import Contents
from cl_interp.checkpoints.heads import SavedHead, saved_heads
from cl_interp.checkpoints.hugging_face import model_of
from cl_interp.checkpoints.method_state import declared_classifier, saved_buffer
from cl_interp.checkpoints.names import count_prefixes, is_head_or_copy, sounds_like_copy, under
from cl_interp.errors import InputError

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
_OFFER_ACCURACY = (
    "# expected_accuracy = [0.9, 0.8]  # as logged on each task just learned: checks the model"
)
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
    paths: Sequence[Path],
    last: Contents,
    outputs: Sequence[int | None],
    seen: Sequence[int | None],
    folder: Path,
) -> str:
    """A study file in `folder` for `paths`, whose heads have `outputs` rows, of which `seen` had
    been trained, as far as the files say."""
    order, known = mammoth.class_order(last), mammoth.benchmark(last)
    ends, evidence = _task_ends(outputs, seen, known)
    tasks = [[order.get(output, output) for output in range(a, b)] for a, b in pairwise(ends)]
    source = f"{evidence}, in the saved class order" if order else evidence
    logged, model = mammoth.logged_accuracy(last, len(paths)), _model(paths[-1], last)
    lines = [
        "# A draft study file, to save in this folder. Check each line that has a comment.",
        'scenario = "class"  # or "task", or "domain"',
        f"tasks = {tasks}  # {source}: list your labels or class names in the order learned",
        "checkpoints = [",
        *(f"    {_text(_seen_from(folder, path))}," for path in paths),
        "]",
        f"expected_accuracy = {logged}" if logged else _OFFER_ACCURACY,
        "",
        "[model]",
        *model,
        *_classifier(last),
        '# outputs = "labels"  # if output j is label j, and not the j-th class in `tasks`',
        "",
        *(["[replay]", "buffer = true", ""] if saved_buffer(last) else []),
        "[data]",
        *_data(known, guessed_vit=model[0].endswith(_GUESSED_VIT)),
    ]
    return "\n".join(lines) + "\n"


def _task_ends(
    outputs: Sequence[int | None], seen: Sequence[int | None], known: mammoth.Benchmark | None
) -> tuple[list[int], str]:
    """The number of outputs before each task and after the last, and what that rests on."""

    def equal(size: int) -> list[int]:
        return [size * task for task in range(len(outputs) + 1)]

    grown, trained = ([0, *(count or 0 for count in counts)] for counts in (outputs, seen))
    if known:
        return equal(known.classes_per_task), "as in the saved data set"
    if len(grown) > 2 and all(a < b for a, b in pairwise(grown)):
        return grown, "a guess from the heads' sizes"
    if all(a < b for a, b in pairwise(trained)):
        return trained, "a guess from the buffers' labels"
    return equal(
        max(grown[-1] // len(outputs), 1) if grown[-1] else 2
    ), "a guess from the heads' sizes"


def _classifier(contents: Contents) -> list[str]:
    try:
        declared = declared_classifier(contents, corrected=False)
    except InputError as error:
        return [f"# {error}"]
    return [] if declared == "head" else [f'classifier = "{declared}"']


def _data(known: mammoth.Benchmark | None, guessed_vit: bool) -> list[str]:
    source = _text(known.source if known and known.source else "path/to/data")
    lines = [f"source = {source}  # a hub name, a folder of parquet files, or image folders"]
    if known and known.mean:
        return [*lines, f"mean = {known.mean}", f"std = {known.std}"]
    return [*lines, *(_ASK_NORMALISATION if guessed_vit else _OFFER_NORMALISATION), "# size = 224"]


def _model(path: Path, contents: Contents) -> list[str]:
    if own := mammoth.backbone(contents):
        return [
            f"factory = {_text(own[0])}  # Mammoth's own code: save this file in its root folder",
            f"args = {_inline(own[1])}",
        ]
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
        f"args = {_inline(args)}",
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


def _inline(numbers: Mapping[str, int | float]) -> str:
    return f"{{ {', '.join(f'{key} = {value}' for key, value in numbers.items())} }}"


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
