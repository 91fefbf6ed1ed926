"""TransformerLens's names for the activations in a text model of the transformers library."""

from torch import nn

from cl_interp.models.hooks import HookInstaller, input_of, output_of
from cl_interp.models.vit_names import before_norm

_ATTENTION = ("attn", "self_attn", "attention")
_SECOND_NORM = ("ln_2", "post_attention_layernorm")
_MLP_OUTPUT = ("c_proj", "down_proj", "dense_4h_to_h", "fc2")


def reads_text(model: nn.Module) -> bool:
    """Whether it is a text model of the transformers library."""
    return getattr(model, "main_input_name", None) == "input_ids"


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The transformer's blocks: the list of modules that holds the most weights."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda x: sum(w.numel() for w in x.parameters()), default=()))


def text_installers(model: nn.Module) -> dict[str, HookInstaller]:
    """The installers of every block's activations, by name."""
    return {
        f"blocks.{number}.{name}": install
        for number, block in enumerate(blocks_of(model))
        for name, install in _block_installers(block).items()
    }


def _block_installers(block: nn.Module) -> dict[str, HookInstaller]:
    installers = {"hook_resid_pre": input_of(block), "hook_resid_post": output_of(block)}
    parts = dict(block.named_children())
    attention, norm = (_first(parts, names) for names in (_ATTENTION, _SECOND_NORM))
    mlp = parts.get("mlp")
    # With further norms, what a layer puts out is not what joins the residual stream.
    if (
        not (attention and norm and mlp)
        or sum("Norm" in type(x).__name__ for x in parts.values()) != 2
    ):
        return installers
    installers |= {"hook_attn_out": output_of(attention), "hook_mlp_out": output_of(mlp)}
    if last := _first(dict(mlp.named_children()), _MLP_OUTPUT):
        installers["mlp.hook_post"] = input_of(last)
    if not getattr(block, "use_parallel_residual", False):
        installers["hook_resid_mid"] = before_norm(norm)
    return installers


def _first(modules: dict[str, nn.Module], names: tuple[str, ...]) -> nn.Module | None:
    return next((modules[name] for name in names if name in modules), None)
