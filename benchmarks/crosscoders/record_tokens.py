"""Record ViT-B/16 token activations before and after its fine-tuning on ImageNet-1k."""

import argparse

import torch
from datasets import load_dataset
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoImageProcessor, ViTModel

CHECKPOINTS = ("google/vit-base-patch16-224-in21k", "google/vit-base-patch16-224")


@torch.inference_mode()
def tokens(name: str, images: list, blocks: int, per_image: int) -> Tensor:
    """(images × per_image, width): the residual stream after so many blocks, at random tokens."""
    model = ViTModel.from_pretrained(name, num_hidden_layers=blocks, add_pooling_layer=False)
    model.layernorm = torch.nn.Identity()
    model.bfloat16()
    pixels = AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt").pixel_values
    stream = torch.cat([model(batch.bfloat16()).last_hidden_state for batch in pixels.split(8)])
    order = torch.rand(stream.shape[:2], generator=torch.Generator().manual_seed(0)).argsort(1)
    return stream.take_along_dim(order[:, :per_image, None], 1).flatten(0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the safetensors file to write")
    parser.add_argument("--data", default="uoft-cs/cifar10")
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--per-image", type=int, default=100)
    args = parser.parse_args()
    images = load_dataset(args.data, split="train")[: args.images]["img"]
    recorded = [tokens(name, images, args.blocks, args.per_image) for name in CHECKPOINTS]
    save_file({"tokens": torch.stack(recorded, 1)}, args.out)


if __name__ == "__main__":
    main()
