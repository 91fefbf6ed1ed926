"""The networks. Each builder takes the inputs' shape and the number of outputs."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from cl_interp.models.products import FastProducts

Builder = Callable[[Sequence[int], int], nn.Module]
RESNET18: dict[str, Any] = {"widths": (64, 128, 256, 512), "blocks": 2, "stride": 1}


def mlp(
    shape: Sequence[int], outputs: int, width: int = 256, depth: int = 2, activation: str = "relu"
) -> nn.Sequential:
    """`depth` hidden layers. Those after the first start orthogonal."""
    unit, gain = {"relu": (nn.ReLU, math.sqrt(2)), "tanh": (nn.Tanh, 5 / 3)}[activation]
    first = nn.Linear(math.prod(shape), width)
    nn.init.normal_(first.weight, std=gain / math.sqrt(first.in_features))
    model = nn.Sequential(nn.Flatten(), first, unit())
    for _ in range(depth - 1):
        layer = nn.Linear(width, width)
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
        model.extend([layer, unit()])
    return model.append(nn.Linear(width, outputs))


def convnet(shape: Sequence[int], outputs: int, width: int = 128) -> nn.Sequential:
    """Three convolutions and two hidden layers."""
    model = nn.Sequential()
    for pair in pairwise([shape[0], width // 4, width // 2, width]):
        model.extend([nn.Conv2d(*pair, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)])
    return model.extend(mlp([width, shape[1] // 8, shape[2] // 8], outputs, width))


def vit(
    shape: Sequence[int],
    outputs: int,
    width: int = 96,
    depth: int = 4,
    grid: int = 4,
    pool: str = "token",
) -> nn.Module:
    """A vision transformer on `grid` by `grid` patches."""
    from timm.models import VisionTransformer

    return VisionTransformer(
        img_size=shape[1],
        patch_size=shape[1] // grid,
        in_chans=shape[0],
        num_classes=outputs,
        embed_dim=width,
        depth=depth,
        num_heads=max(width // 32, 1),
        global_pool=pool,
        fc_norm=False,
    )


def pretrained_vit(
    shape: Sequence[int], outputs: int, name: str = "vit_tiny_patch16_224", pool: str = "token"
) -> nn.Module:
    """One of timm's ImageNet ViTs, for images of this size, with a new head."""
    import timm

    settings = {"img_size": shape[1], "global_pool": pool, "fc_norm": False}
    model = timm.create_model(name, True, num_classes=outputs, **settings)
    # It learned from pixels over a spread of 0.5. Ours are over their own, which is about half
    # that.
    model.patch_embed.proj.weight.data /= 2
    return model


@torch.no_grad()
def vit_tokens(model: Any, inputs: Tensor, blocks: int) -> Tensor:
    """A timm ViT's tokens before its last so many blocks."""
    first = model.blocks[: len(model.blocks) - blocks]
    with FastProducts():
        return torch.cat([first(model._pos_embed(model.patch_embed(x))) for x in inputs.split(64)])


def vit_tail(model: Any, blocks: int) -> nn.Sequential:
    """The rest of that ViT, from those tokens to the logits. It shares the model's weights."""
    last, pool = model.blocks[len(model.blocks) - blocks :], _Pool(model.global_pool)
    return nn.Sequential(OrderedDict(blocks=last, norm=model.norm, pool=pool, head=model.head))


class _Pool(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 1:].mean(1) if self.kind == "avg" else tokens[:, 0]


def resnet(
    shape: Sequence[int],
    outputs: int,
    widths: Sequence[int] = (16, 32, 64),
    blocks: int = 1,
    stride: int = 2,
) -> nn.Sequential:
    """A ResNet for small images."""
    from timm.models.resnet import BasicBlock, downsample_conv

    def stage(inputs: int, width: int) -> nn.Sequential:
        shrink = (2, downsample_conv(inputs, width, 1, 2)) if inputs != width else ()
        rest = (BasicBlock(width, width) for _ in range(blocks - 1))
        return nn.Sequential(BasicBlock(inputs, width, *shrink), *rest)

    stem = nn.Conv2d(shape[0], widths[0], 3, stride, padding=1, bias=False)
    stages = (stage(*pair) for pair in pairwise([widths[0], *widths]))
    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(stem, nn.BatchNorm2d(widths[0]), nn.ReLU()),
            **{f"layer{n}": module for n, module in enumerate(stages, 1)},
            pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            fc=nn.Linear(widths[-1], outputs),
        )
    )


def from_timm(shape: Sequence[int], outputs: int, name: str, size: int | None = None) -> nn.Module:
    """A pretrained timm model with a new head, on images enlarged to `size`."""
    import timm

    model = timm.create_model(name, True, num_classes=outputs, in_chans=shape[0])
    if size is None:
        return model
    return nn.Sequential(OrderedDict(resize=nn.Upsample(size, mode="bilinear"), net=model))


class Adapted(nn.Module):
    """A linear layer plus a low-rank adapter that starts at zero."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        """The layer's output, corrected."""
        return self.layer(inputs) + self.up(self.down(inputs))
