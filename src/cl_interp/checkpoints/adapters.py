"""PEFT folders: an adapter, such as LoRA, on top of a pretrained model."""

import warnings
from pathlib import Path

from torch import Tensor, nn

from cl_interp.checkpoints import hugging_face
from cl_interp.checkpoints.growth import resize_tensors
from cl_interp.checkpoints.names import listing, parent, splits
from cl_interp.errors import InputError
from cl_interp.plugins import error_context

_PREFIX = "base_model.model."


def merge_adapter(base: nn.Module, folder: Path, tensors: dict[str, Tensor]) -> nn.Module:
    """`base` with the adapter folded into its weights, so that its module paths stay valid."""
    hugging_face.require("peft")
    import peft

    with error_context("Applying the adapter"), warnings.catch_warnings(action="ignore"):
        config = peft.PeftConfig.from_pretrained(str(folder))
        modules = {parent(a): parent(b) for a, b in hugging_face.current_names(base).items()}
        saved = {_current(name, modules): tensor for name, tensor in tensors.items()}
        if saved.keys() != tensors.keys() and not getattr(config, "alpha_pattern", None):
            # Its targets are named as an older transformers named them.
            config.target_modules = {_module(name) for name in saved if ".lora_" in name}
        resize_tensors(base, {name.removeprefix(_PREFIX): x for name, x in saved.items()})
        model = peft.PeftModel(base, config)
        wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        if missing := [name for name in wanted if name not in saved]:
            raise InputError(f"The adapter lacks {listing(missing)}. Save it again.")
        if unused := peft.set_peft_model_state_dict(model, saved).unexpected_keys:
            raise InputError(f"The model has no place for {listing(unused)}. Check [model].")
        return model.merge_and_unload()


def _module(name: str) -> str:
    return name.removeprefix(_PREFIX).partition(".lora_")[0]


def _current(name: str, modules: dict[str, str]) -> str:
    plain = name.removeprefix(_PREFIX)
    for start, end in splits(plain):
        if start[:-1] in modules:
            return f"{_PREFIX}{modules[start[:-1]]}.{end}"
    return name
