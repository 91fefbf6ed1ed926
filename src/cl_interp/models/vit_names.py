"""TransformerLens's names for the activations in a timm ViT block, with its axis orders."""

from typing import Any

from einops import rearrange
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cl_interp.models.taps import Edit, Tap, input_of, output_of

BY_HEAD = tuple(f"attn.hook_{name}" for name in ("q", "k", "v", "z", "pattern"))
"""The names whose activations have an axis of heads."""


def vit_taps(model: nn.Module) -> dict[str, Tap]:
    """The taps of every timm ViT block and patch embedding in the model, by name."""
    taps: dict[str, Tap] = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if _is(module, "VisionTransformer"):
            taps[f"{prefix}hook_embed"] = output_of(module.get_submodule("patch_embed"))
        if _is(module, "Block"):
            taps |= {prefix + name: tap for name, tap in _block_taps(module).items()}
    return taps


def _is(module: nn.Module, name: str) -> bool:
    wanted = ("timm.models.vision_transformer", name)
    return any((kind.__module__, kind.__name__) == wanted for kind in type(module).__mro__)


def _block_taps(block: Any) -> dict[str, Tap]:
    taps = {
        "hook_resid_pre": input_of(block),
        "hook_resid_mid": _resid_mid(block),
        "hook_resid_post": output_of(block),
        "hook_attn_out": output_of(block.ls1),
        "hook_mlp_out": output_of(block.ls2),
        "ln1.hook_normalized": output_of(block.norm1),
        "ln2.hook_normalized": output_of(block.norm2),
    }
    if hasattr(block.mlp, "fc1"):
        taps |= {"mlp.hook_pre": output_of(block.mlp.fc1), "mlp.hook_post": input_of(block.mlp.fc2)}
    if hasattr(block.attn, "qkv") and hasattr(block.attn, "norm"):
        taps |= {f"attn.hook_{name}": _qkv(block.attn, part) for part, name in enumerate("qkv")}
        taps |= {"attn.hook_z": _z(block.attn), "attn.hook_pattern": _pattern(block.attn)}
    return taps


def _resid_mid(block: Any) -> Tap:
    # No module returns it. Writing into the second norm's input also reaches the skip connection.
    return lambda edit: input_of(block.norm2)(lambda x: x.copy_(edit(x.clone())))


def _qkv(attn: Any, part: int) -> Tap:
    def tap(edit: Edit) -> list[RemovableHandle]:
        def one_part(qkv: Tensor) -> Tensor:
            parts = qkv.unflatten(-1, (3, attn.num_heads, -1))
            return parts.select_scatter(edit(parts[:, :, part]), 2, part).flatten(2)

        return output_of(attn.qkv)(one_part)

    return tap


def _z(attn: Any) -> Tap:
    return lambda edit: input_of(attn.norm)(
        lambda z: edit(z.unflatten(-1, (attn.num_heads, -1))).flatten(2)
    )


def _pattern(attn: Any) -> Tap:
    """Fused attention forms no pattern, so compute one beside it and add what an edit changes."""

    def tap(edit: Edit) -> list[RemovableHandle]:
        seen: dict[str, Tensor] = {}

        def keep(name: str) -> Edit:
            return lambda x: seen.setdefault(name, x)

        def correct(z: Tensor) -> Tensor:
            q, k = seen.pop("q_norm"), seen.pop("k_norm")
            v = rearrange(seen.pop("qkv"), "b n (part h d) -> part b h n d", part=3, h=q.shape[1])[
                2
            ]
            pattern = (q @ k.mT * attn.scale).softmax(-1)
            return z + rearrange((edit(pattern.clone()) - pattern) @ v, "b h n d -> b n (h d)")

        keepers = (output_of(getattr(attn, n))(keep(n)) for n in ("qkv", "q_norm", "k_norm"))
        return [handle for handles in keepers for handle in handles] + input_of(attn.norm)(correct)

    return tap
