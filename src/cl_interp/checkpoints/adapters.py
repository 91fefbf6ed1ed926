"""PEFT folders: an adapter, such as LoRA, on top of a pretrained model."""

import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from cl_interp.checkpoints import hugging_face
from cl_interp.checkpoints.contents import read_json
from cl_interp.checkpoints.growth import resize_tensors
from cl_interp.checkpoints.names import listing, outside_blocks, parent, sounds_like_head, splits
from cl_interp.errors import InputError
from cl_interp.plugins import error_context

_PREFIX = "base_model.model."


def merge_adapter(
    base: nn.Module, folder: Path, tensors: dict[str, Tensor], keep_half: bool = False
) -> nn.Module:
    """`base` with the adapter folded into its weights, so that its module paths stay valid. With
    `keep_half`, it stays beside weights in half precision, which would round much of it away."""
    hugging_face.require("peft")
    import peft

    with error_context("Applying the adapter"), warnings.catch_warnings(action="ignore"):
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning:
            raise InputError("The adapter adds virtual tokens, which is not supported.")
        modules = {parent(a): parent(b) for a, b in hugging_face.current_names(base).items()}
        saved = {_current(name, modules): tensor for name, tensor in tensors.items()}
        if saved.keys() != tensors.keys():
            _rename_targets(config, modules)
        resize_tensors(base, {name.removeprefix(_PREFIX): x for name, x in saved.items()})
        model = peft.PeftModel(base, config)
        wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        if missing := [name for name in wanted if name not in saved]:
            raise InputError(f"The adapter lacks {listing(missing)}. Save it again.")
        unexpected = peft.set_peft_model_state_dict(model, saved).unexpected_keys
        if unused := [name for name in unexpected if name not in wanted]:
            raise InputError(f"The model has no place for {listing(unused)}. Check [model].")
        if keep_half and next(base.parameters()).element_size() < 4:
            return model.get_base_model()
        return model.merge_and_unload()


def adapter_doubts(model: nn.Module, saved: Collection[str]) -> tuple[str, ...]:
    """What training usually changes, and this adapter leaves as the base model has it."""
    doubts = []
    tracked = [x for x in model.modules() if isinstance(x, _NormBase) and x.track_running_stats]
    if len(tracked) > sum(name.endswith("running_mean") for name in saved):
        doubts.append(
            "The base model has BatchNorm, whose running statistics move in training, and the "
            "adapter does not hold them. Train with those layers in `modules_to_save`, or save the "
            "merged model."
        )
    if not any(sounds_like_head(outside_blocks(name)) for name in saved):
        doubts.append(
            "The adapter holds no head, so the base model's would be used. Train with the head in "
            "`modules_to_save`."
        )
    return tuple(doubts)


def random_start(folder: Path) -> str | None:
    """The adapter's `init_lora_weights`, if that is PiSSA's randomised SVD."""
    start = read_json(folder / hugging_face.ADAPTER_CONFIG).get("init_lora_weights")
    return start if "niter" in str(start) else None


def _rename_targets(config: Any, modules: dict[str, str]) -> None:
    """Give the modules that an older transformers named otherwise their present names."""

    def current(pattern: str, whole: bool = False) -> list[str]:
        pattern = pattern if whole else rf"(.*\.)?({pattern})"
        return [new for old, new in modules.items() if re.fullmatch(pattern, old)]

    targets = config.target_modules
    if isinstance(targets, str):
        config.target_modules = "|".join([targets, *map(re.escape, current(targets, whole=True))])
    else:
        config.target_modules = {*targets, *(new for x in targets for new in current(re.escape(x)))}
    for name in ("rank_pattern", "alpha_pattern"):
        if values := getattr(config, name, None):
            values.update({new: x for old, x in values.items() for new in current(old)})


def _current(name: str, modules: dict[str, str]) -> str:
    plain = name.removeprefix(_PREFIX)
    for start, end in splits(plain):
        if start[:-1] in modules:
            return f"{_PREFIX}{modules[start[:-1]]}.{end}"
    return name
