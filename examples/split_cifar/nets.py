"""Networks for 32-pixel images."""

import timm
from timm.models.resnet import BasicBlock, downsample_conv
from torch import Tensor, nn


def vit(classes: int = 10) -> nn.Module:
    """Four blocks of width 96, on 16 patches."""
    return timm.create_model(
        "vit_tiny_patch16_224",
        img_size=32,
        patch_size=8,
        embed_dim=96,
        depth=4,
        num_classes=classes,
    )


class ResNet(nn.Module):
    """Three residual blocks, ending at `width` channels."""

    def __init__(self, classes: int = 10, width: int = 64) -> None:
        super().__init__()
        narrow, middle = width // 4, width // 2
        self.stem = nn.Sequential(
            nn.Conv2d(3, narrow, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(narrow),
            nn.ReLU(inplace=True),
        )
        self.layer1 = BasicBlock(narrow, narrow)
        self.layer2 = BasicBlock(narrow, middle, 2, downsample_conv(narrow, middle, 1, 2))
        self.layer3 = BasicBlock(middle, width, 2, downsample_conv(middle, width, 1, 2))
        self.fc = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        """Logits."""
        maps = self.layer3(self.layer2(self.layer1(self.stem(images))))
        return self.fc(maps.mean((2, 3)))


def convnext(classes: int = 10) -> nn.Module:
    """One block in each of four narrow stages."""
    return timm.create_model(
        "convnext_atto",
        depths=(1, 1, 1, 1),
        dims=(24, 48, 64, 96),
        kernel_sizes=3,
        ls_init_value=1.0,
        num_classes=classes,
    )


def resnet18(classes: int = 10, size: int = 128, pretrained: bool = False) -> nn.Module:
    """timm's ResNet-18, on images enlarged to `size` pixels."""
    net = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=classes)
    return nn.Sequential(nn.Upsample(size, mode="bilinear"), net)
