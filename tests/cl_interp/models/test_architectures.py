"""Small architectures from three libraries, each beside a plain loop with torch's own hooks.

Each library's source says which axis holds the channels; that is written down here.
"""

from functools import partial

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.utils.data import TensorDataset
from torchvision import models

import cl_interp
from cl_interp import InputError
from cl_interp.models.model import Model

OBLONG, SQUARE, FIRST, LAST = (32, 64), (32, 32), 1, -1
VIT = {"img_size": OBLONG, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}
SWIN = {"img_size": OBLONG, "embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2), "window_size": 2}
TIMM = {
    "vit_tiny_patch16_224": (LAST, VIT),
    "vit_little_patch16_reg1_gap_256": (LAST, VIT),
    "vit_small_patch14_reg4_dinov2": (LAST, VIT),
    "deit_tiny_distilled_patch16_224": (LAST, VIT),
    "beit_base_patch16_224": (LAST, VIT),
    "eva02_tiny_patch14_224": (LAST, VIT | {"embed_dim": 32}),
    "mixer_s16_224": (LAST, {"img_size": OBLONG}),
    "gmlp_ti16_224": (LAST, {"img_size": OBLONG}),
    "resmlp_12_224": (LAST, {"img_size": OBLONG}),
    "swin_tiny_patch4_window7_224": (LAST, SWIN),
    "swinv2_tiny_window8_256": (LAST, SWIN),
    "test_mambaout": (LAST, {}),
    "test_resnet": (FIRST, {}),
    "test_convnext": (FIRST, {}),
    "test_efficientnet": (FIRST, {}),
    "test_efficientnet_gn": (FIRST, {}),
    "test_byobnet": (FIRST, {}),
    "test_nfnet": (FIRST, {}),
    "mobilenetv3_small_050": (FIRST, {}),
    "lcnet_035": (FIRST, {}),
    "regnetx_002": (FIRST, {}),
    "dla46_c": (FIRST, {}),
    "poolformer_s12": (FIRST, {}),
    "mobilevit_xxs": (FIRST, {}),
}
TORCHVISION = {
    "resnet": (FIRST, OBLONG, partial(models.ResNet, models.resnet.BasicBlock, [1] * 4)),
    "mobilenet_v2": (FIRST, OBLONG, partial(models.mobilenet_v2, width_mult=0.25)),
    "shufflenet": (FIRST, OBLONG, models.shufflenet_v2_x0_5),
    "mnasnet": (FIRST, OBLONG, models.mnasnet0_5),
    "densenet": (FIRST, OBLONG, partial(models.DenseNet, 4, (2, 2), 8)),
    "squeezenet": (FIRST, OBLONG, models.squeezenet1_1),
    "swin": (LAST, OBLONG, partial(models.SwinTransformer, [4, 4], 8, [1, 1], [2, 2], [2, 2])),
    "vit": (LAST, SQUARE, partial(models.VisionTransformer, 32, 8, 2, 2, 16, 16)),
}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
ENCODER |= {"intermediate_size": 16, "image_size": OBLONG}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
HUB_SWIN = {
    "image_size": 32,
    "embed_dim": 8,
    "depths": [1, 1],
    "num_heads": [2, 2],
    "window_size": 2,
}
TRANSFORMERS = {
    "ViTForImageClassification": (LAST, ENCODER),
    "DeiTForImageClassificationWithTeacher": (LAST, ENCODER),
    "BeitForImageClassification": (LAST, ENCODER),
    "Dinov2ForImageClassification": (LAST, ENCODER | {"image_size": 32}),
    "Dinov2WithRegistersForImageClassification": (LAST, ENCODER | {"image_size": 32}),
    "SwinForImageClassification": (LAST, HUB_SWIN),
    "ResNetForImageClassification": (FIRST, STAGES | {"embedding_size": 8}),
    "RegNetForImageClassification": (FIRST, STAGES | {"embedding_size": 8, "groups_width": 4}),
    "ConvNextForImageClassification": (FIRST, STAGES | {"num_stages": 2}),
    "ConvNextV2ForImageClassification": (FIRST, STAGES | {"num_stages": 2}),
    "MobileNetV2ForImageClassification": (FIRST, {"depth_multiplier": 0.25}),
}
REFUSED = {"torchvision squeezenet": "No head was found"}
"""It classifies each position and then averages, so no vector settles its logits."""


def from_transformers(name, settings, num_classes):
    kind = getattr(transformers, name)
    return kind(kind.config_class(num_labels=num_classes, **settings))


CASES = {
    **{
        f"timm {x}": (axis, OBLONG, partial(timm.create_model, x, **args))
        for x, (axis, args) in TIMM.items()
    },
    **{f"torchvision {name}": case for name, case in TORCHVISION.items()},
    **{
        f"transformers {x}": (axis, OBLONG, partial(from_transformers, x, args))
        for x, (axis, args) in TRANSFORMERS.items()
    },
}


def lively(build, inputs):
    """Zero heads and fresh BatchNorm statistics would make every image look alike."""
    torch.manual_seed(0)
    model = build(num_classes=4)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
        model(inputs)
    return model.eval()


@torch.no_grad()
def plain_loop(model, inputs, sites):
    """The logits, the input of the layers that make them, and each site's output."""
    seen, features = {}, []
    for name, module in model.named_modules():
        if name in sites:
            module.register_forward_hook(
                lambda _, __, y, name=name: seen.update(
                    {name: (y[0] if isinstance(y, tuple) else y).clone()}
                )
            )
        if getattr(module, "out_features", None) == 4 or getattr(module, "out_channels", None) == 4:
            module.register_forward_pre_hook(lambda _, x: features.append(x[0].flatten(1)))
    output = model(inputs)
    heads = 2 if "dist" in "".join(dict(model.named_modules())) else 1
    return getattr(output, "logits", output), torch.cat(features[-heads:], 1), seen


@pytest.mark.parametrize("name", CASES)
def test_logits_features_and_depth_sites_are_a_plain_loops(name, tmp_path):
    axis, size, build = CASES[name]
    inputs = torch.randn(6, 3, *size, generator=torch.Generator().manual_seed(1))
    model, data = lively(build, inputs), TensorDataset(inputs, torch.arange(6) % 4)
    study = cl_interp.Study(
        scenario="class",
        tasks=[cl_interp.Task(data, data)],
        checkpoints=[model],
        sites=["depth"],
        tokens="all",
        check=False,
    )
    if name in REFUSED:
        with pytest.raises(InputError, match=REFUSED[name]):
            cl_interp.record(study, tmp_path)
        return
    context = cl_interp.record(study, tmp_path)
    sites = context.manifest.studied
    logits, features, outputs = plain_loop(model, inputs, sites)
    close = partial(
        torch.testing.assert_close, atol=2e-2 if torch.cuda.is_available() else 2e-3, rtol=2e-3
    )
    close(context.logits(0, 0, "test"), logits)
    close(context.activations(0, 0, "test"), features)
    assert len(sites) > 1 and not context.network(0).per_image
    for site in sites:
        expected, info = outputs[site].movedim(axis, -1), context.manifest.sites[site]
        close(next(context.batches(0, 0, "test", site)), expected.flatten(1, -2))
        if expected.ndim == 4:
            assert info.grid == expected.shape[1:3]
        else:
            rows, columns = info.grid
            assert columns * size[0] == rows * size[1] and info.positions - rows * columns <= 5
            assert info.class_token == (info.positions > rows * columns and "gap" not in name)


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.block = nn.Conv1d(2, 6, 1), nn.TransformerEncoderLayer(6, 2, 8, 0.0)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.block(self.conv(x).permute(2, 0, 1)).mean(0))


def test_time_series_and_sequence_first_blocks_whose_sizes_are_all_equal():
    module, x = SequenceFirst().eval(), torch.randn(6, 2, 6)
    model = Model(module, x)
    logits, cache = model.run(x, ["conv", "block"])
    torch.testing.assert_close(cache["conv"], module.conv(x).mT)
    torch.testing.assert_close(
        cache["block"], module.block(cache["conv"].transpose(0, 1)).transpose(0, 1)
    )
    torch.testing.assert_close(model.readout("block")(cache["block"]), logits)


def test_a_head_of_class_means_in_a_buffer_is_the_head():
    class Means(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("means", torch.randn(3, 6))

        def forward(self, h):
            return -torch.cdist(h, self.means)

    module = nn.Sequential(nn.Linear(12, 20), nn.Linear(20, 6), Means())
    assert Model(module, torch.randn(4, 12)).head_paths == ["2"]
