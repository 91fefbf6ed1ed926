"""Pretrained networks, fine-tuned on CIFAR-100's superclasses. They never see the fine labels.

Only the last block is trained, so the output of the earlier ones is computed once.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate, one_hot
from transformers import AutoModel

from benchmarks.mixed_precision import autocast

CLASSES = 4
"""Superclasses in a task. Each holds five fine classes."""
ERASED = 3
"""How many of the first task's fine classes one more fine-tuning erases."""
RATE, LATER_RATE = 1e-3, 6e-3
"""Later tasks take longer steps, so that there is forgetting to explain."""
SPLITS = ("train", "test")


class Backbone(nn.Module):
    """Pixels from 0 to 1 go through `early`, which is frozen, and `late`, which is trained."""

    def __init__(self, size: int, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def early(self, images: Tensor) -> Tensor:
        """The input of the last block."""
        return self.frozen((interpolate(images, self.size, mode="bicubic") - self.mean) / self.std)

    def forward(self, images: Tensor) -> Tensor:
        """The head's input."""
        return self.late(self.early(images))


class Apply(nn.Module):
    """A module with fixed keyword arguments."""

    def __init__(self, module: nn.Module, **arguments: object) -> None:
        super().__init__()
        self.module, self.arguments = module, arguments

    def forward(self, inputs: Tensor) -> Tensor:
        """The module's output."""
        return self.module(inputs, **self.arguments)


class ClassToken(nn.Module):
    """Keeps the first token."""

    def forward(self, tokens: Tensor) -> Tensor:
        """(image, width)"""
        return tokens[:, 0]


IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def dinov2() -> Backbone:
    """DINOv2-small at 70 pixels."""
    model, net = AutoModel.from_pretrained("facebook/dinov2-small"), Backbone(70, *IMAGENET)
    net.frozen = nn.Sequential(model.embeddings, *model.encoder.layer[:-1])
    net.late = nn.Sequential(model.encoder.layer[-1], ClassToken(), model.layernorm)
    return net.eval()


def resnet18() -> Backbone:
    """ImageNet's ResNet-18 at 128 pixels."""
    model, net = timm.create_model("resnet18.a1_in1k", pretrained=True), Backbone(128, *IMAGENET)
    *blocks, last = (*model.layer1, *model.layer2, *model.layer3, *model.layer4)
    net.frozen = nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool, *blocks)
    net.late = nn.Sequential(last, model.global_pool)
    return net.eval()


def vit_base() -> Backbone:
    """ImageNet's ViT-B/16 at 96 pixels."""
    model = AutoModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False)
    net = Backbone(96, [0.5] * 3, [0.5] * 3)
    embed = Apply(model.embeddings, interpolate_pos_encoding=True)
    net.frozen = nn.Sequential(embed, *model.layers[:-1])
    net.late = nn.Sequential(model.layers[-1], ClassToken(), model.layernorm)
    return net.eval()


@dataclass(frozen=True)
class Setting:
    """A network, and the first superclass of each of its tasks."""

    build: Callable[[], Backbone]
    firsts: tuple[int, ...]

    @property
    def tasks(self) -> list[list[int]]:
        """Each task's superclasses."""
        return [list(range(first, first + CLASSES)) for first in self.firsts]


SETTINGS = {
    "dinov2": Setting(dinov2, (0, 4)),
    "resnet18": Setting(resnet18, (0, 4, 16)),
    "vit-base": Setting(vit_base, (8, 12)),
}
"""`vit-base` and its classes had no part in the design of the method."""


def read_images(source: str, split: str, setting: Setting) -> dict[str, Tensor]:
    """The setting's `images`, with each one's `fine` label and its `label`: its model output."""
    rows = datasets.load_dataset(source, split=split)
    order = [label for task in setting.tasks for label in task]
    rows = rows.select(np.flatnonzero(np.isin(rows["coarse_label"], order)))
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in rows["img"]]))
    return {
        "images": pixels.permute(0, 3, 1, 2).contiguous(),
        "label": torch.tensor([order.index(label) for label in rows["coarse_label"]]),
        "fine": torch.tensor(list(rows["fine_label"])),
    }


def fine_tune(late: nn.Module, head: nn.Module, early: Tensor, goals: Tensor, rate: float) -> None:
    """Two epochs of AdamW on the parameters that take gradients. BatchNorm's statistics stay."""
    weights = [x for x in (*late.parameters(), *head.parameters()) if x.requires_grad]
    batches = [rows for _ in range(2) for rows in torch.randperm(len(early)).split(64)]
    optimizer = torch.optim.AdamW(weights, rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=len(batches))
    for rows in batches:
        with autocast():
            loss = cross_entropy(head(late(early[rows].float())), goals[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def in_batches(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """The function's output on all inputs, in mixed precision."""
    with autocast():
        return torch.cat([function(batch) for batch in inputs.split(64)])


def prepare(name: str, source: str, folder: Path) -> dict[str, Tensor]:
    """Train a setting, unless `folder` holds it already.

    The result has the heads' `weight` and `bias`, which are frozen once learned, and the `erased`
    fine classes. For each split it has what `read_images` gives; `features`, (image, checkpoint,
    width); and `erased_features`, those of the first checkpoint after the erasure.
    """
    path = folder / name / "features.safetensors"
    if path.exists():
        return load_file(path)
    torch.manual_seed(0)
    setting = SETTINGS[name]
    net, data = setting.build(), {split: read_images(source, split, setting) for split in SPLITS}
    early = {
        split: in_batches(lambda images: net.early(images / 255).bfloat16(), data[split]["images"])
        for split in SPLITS
    }
    labels, fine = data["train"]["label"], data["train"]["fine"]
    width = in_batches(net.late, early["test"][:1].float()).shape[1]
    heads, blocks = [nn.Linear(width, CLASSES) for _ in setting.tasks], []
    for task, head in enumerate(heads):
        rows, rate = labels // CLASSES == task, LATER_RATE if task else RATE
        fine_tune(net.late, head, early["train"][rows], labels[rows] % CLASSES, rate)
        blocks.append(copy.deepcopy(net.late))

    # One fine class from each of three superclasses is taught that every answer is as likely.
    rows, eraser = labels < CLASSES, copy.deepcopy(blocks[0])
    erased = torch.stack([fine[labels == label].min() for label in range(ERASED)])
    goals = one_hot(labels[rows]).float()
    goals[torch.isin(fine[rows], erased)] = 1 / CLASSES
    fine_tune(eraser, heads[0].requires_grad_(False), early["train"][rows], goals, RATE)

    made = {x: torch.cat([getattr(head, x).detach() for head in heads]) for x in ("weight", "bias")}
    made["erased"] = erased
    for split in SPLITS:
        *features, erased_features = (
            in_batches(lambda h, late=late: late(h.float()).float(), early[split])
            for late in (*blocks, eraser)
        )
        data[split] |= {"features": torch.stack(features, 1), "erased_features": erased_features}
        made |= {f"{split}/{key}": value for key, value in data[split].items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    for task, late in enumerate(blocks):
        save_file(late.state_dict(), path.with_name(f"late_{task}.safetensors"))
    save_file(made, path)
    return made
