"""TransformerLens's names for the activations in a timm ViT block, with its axis orders."""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cl_interp.models.hooks import Hook, HookInstaller, input_of, output_of

BY_HEAD = tuple(f"attn.hook_{name}" for name in ("q", "k", "v", "z", "pattern"))
"""The names whose activations have an axis of heads."""


def vit_installers(model: nn.Module) -> dict[str, HookInstaller]:
    """The installers of every timm ViT block and patch embedding in the model, by name."""
    installers: dict[str, HookInstaller] = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if _is(module, "VisionTransformer"):
            installers[f"{prefix}hook_embed"] = output_of(module.get_submodule("patch_embed"))
        if _is(module, "Block"):
            installers |= {
                prefix + name: install for name, install in _block_installers(module).items()
            }
    return installers


def _is(module: nn.Module, name: str) -> bool:
    wanted = ("timm.models.vision_transformer", name)
    return any((kind.__module__, kind.__name__) == wanted for kind in type(module).__mro__)


def _block_installers(block: Any) -> dict[str, HookInstaller]:
    installers = {
        "hook_resid_pre": input_of(block),
        "hook_resid_mid": before_norm(block.norm2),
        "hook_resid_post": output_of(block),
        "hook_attn_out": output_of(block.ls1),
        "hook_mlp_out": output_of(block.ls2),
        "ln1.hook_normalized": output_of(block.norm1),
        "ln2.hook_normalized": output_of(block.norm2),
    }
    if hasattr(block.mlp, "fc1"):
        installers |= {
            "mlp.hook_pre": output_of(block.mlp.fc1),
            "mlp.hook_post": input_of(block.mlp.fc2),
        }
    if hasattr(block.attn, "qkv") and hasattr(block.attn, "norm"):
        installers |= {
            f"attn.hook_{name}": _qkv(block.attn, part) for part, name in enumerate("qkv")
        }
        installers |= {"attn.hook_z": _z(block.attn), "attn.hook_pattern": _pattern(block.attn)}
    return installers


def before_norm(norm: nn.Module) -> HookInstaller:
    """The residual stream in the middle of a block, which no module returns. Writing into the
    second norm's input also reaches the skip connection."""
    return lambda hook: input_of(norm)(lambda x: x.copy_(hook(x.clone())))


def _qkv(attn: Any, part: int) -> HookInstaller:
    def install(hook: Hook) -> list[RemovableHandle]:
        def one_part(qkv: Tensor) -> Tensor:
            parts = qkv.unflatten(-1, (3, attn.num_heads, -1))
            return parts.select_scatter(hook(parts[:, :, part]), 2, part).flatten(2)

        return output_of(attn.qkv)(one_part)

    return install


def _z(attn: Any) -> HookInstaller:
    return lambda hook: input_of(attn.norm)(
        lambda z: hook(z.unflatten(-1, (attn.num_heads, -1))).flatten(2)
    )


def _pattern(attn: Any) -> HookInstaller:
    """Fused attention forms no pattern, so compute one beside it and add what a hook changes.
    That comes before any hook on z, which is the pattern times the values."""

    def install(hook: Hook) -> list[RemovableHandle]:
        seen: dict[str, Tensor] = {}

        def keep(name: str) -> Hook:
            return lambda x: seen.setdefault(name, x)

        def correct(z: Tensor) -> Tensor:
            q, k = seen.pop("q_norm"), seen.pop("k_norm")
            v = seen.pop("qkv").unflatten(-1, (3, q.shape[1], -1))[:, :, 2].transpose(1, 2)
            pattern = (q @ k.mT * attn.scale).softmax(-1)
            return z + ((hook(pattern.clone()) - pattern) @ v).transpose(1, 2).flatten(2)

        keepers = (output_of(getattr(attn, n))(keep(n)) for n in ("qkv", "q_norm", "k_norm"))
        return [handle for handles in keepers for handle in handles] + input_of(
            attn.norm, first=True
        )(correct)

    return install
