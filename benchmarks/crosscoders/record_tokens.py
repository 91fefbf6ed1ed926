"""Record two related networks' token activations, for `compare.py error`."""

import torch
import typer
from datasets import load_dataset
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoImageProcessor, AutoTokenizer, GPT2Model, ViTModel

from crosscoders.steps import fastest_dtype

DTYPE = fastest_dtype(torch.device("cpu"))
VITS = ("google/vit-base-patch16-224-in21k", "google/vit-base-patch16-224")
GPTS = {"openai-community/gpt2": 6, "distilbert/distilgpt2": 3}
"""Each with half of its number of blocks."""
PER_INPUT = 100

app = typer.Typer(help=__doc__)


@app.command()
@torch.inference_mode()
def images(out: str, data: str = "uoft-cs/cifar10", count: int = 600, blocks: int = 6) -> None:
    """ViT-B/16 before and after its fine-tuning on ImageNet-1k, at random tokens of each image."""
    pictures = load_dataset(data, split="train")[:count]["img"]

    def tokens(name: str) -> Tensor:
        model = ViTModel.from_pretrained(name, num_hidden_layers=blocks, add_pooling_layer=False)
        model.layernorm = torch.nn.Identity()
        model.to(DTYPE)
        processor = AutoImageProcessor.from_pretrained(name)
        pixels = processor(pictures, return_tensors="pt").pixel_values.to(DTYPE)
        stream = torch.cat([model(batch).last_hidden_state for batch in pixels.split(8)])
        order = torch.rand(stream.shape[:2], generator=torch.Generator().manual_seed(0)).argsort(1)
        return stream.take_along_dim(order[:, :PER_INPUT, None], 1).flatten(0, 1)

    save_file({"tokens": torch.stack([tokens(name) for name in VITS], 1).bfloat16()}, out)


@app.command()
@torch.inference_mode()
def text(out: str, data: str, column: str = "text", count: int = 600) -> None:
    """GPT-2 and its distilled copy, halfway up, at every token of a window but the first."""
    corpus = "\n".join(load_dataset(data, split="train")[column])
    ids = AutoTokenizer.from_pretrained(next(iter(GPTS)))(
        corpus[: 10 * count * PER_INPUT], return_tensors="pt"
    ).input_ids
    windows = ids[0, : count * (PER_INPUT + 1)].view(count, -1)

    def tokens(name: str, blocks: int) -> Tensor:
        model = GPT2Model.from_pretrained(name, n_layer=blocks).to(DTYPE)
        model.ln_f = torch.nn.Identity()
        stream = torch.cat([model(batch).last_hidden_state for batch in windows.split(16)])
        return stream[:, 1:].flatten(0, 1)

    save_file(
        {"tokens": torch.stack([tokens(*model) for model in GPTS.items()], 1).bfloat16()}, out
    )


if __name__ == "__main__":
    app()
