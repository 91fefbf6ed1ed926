"""Models of the transformers library, and the folders that `save_pretrained` writes."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cl_interp.checkpoints.checkpoint import Loaded
from cl_interp.checkpoints.contents import read_json
from cl_interp.checkpoints.mismatches import require_all_used
from cl_interp.checkpoints.names import listing, splits
from cl_interp.data.examples import IMAGE, TEXT, TOKEN
from cl_interp.errors import InputError, suggest
from cl_interp.plugins import error_context

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_HEADS = {
    IMAGE: ("ForImageClassification", "ForImageClassificationWithTeacher"),
    TEXT: ("ForSequenceClassification",),
    TOKEN: ("ForCausalLM", "LMHeadModel"),
}
"""The endings of the names of the classes that predict each kind of example."""
_ADAPTER_TASKS = {"SEQ_CLS": TEXT, "CAUSAL_LM": TOKEN}


def is_adapter(path: Path) -> bool:
    """Whether `path` is a PEFT folder."""
    return (path / ADAPTER_CONFIG).is_file()


def is_whole_model(path: Path) -> bool:
    """Whether `path` is a folder with a transformers model and its configuration."""
    config = path / CONFIG
    return not is_adapter(path) and config.is_file() and "model_type" in read_json(config)


def model_of(path: Path) -> str | None:
    """The model that a checkpoint's folder describes, as a hub name or a folder."""
    if is_adapter(path):
        return read_json(path / ADAPTER_CONFIG).get("base_model_name_or_path") or None
    return str(path) if is_whole_model(path) else None


def revision_of(path: Path, name: str) -> str | None:
    """The revision of the model `name` that the adapter in `path` asks for, if any."""
    return (
        read_json(path / ADAPTER_CONFIG).get("revision")
        if is_adapter(path) and model_of(path) == name
        else None
    )


def output_names(path: Path) -> list[str]:
    """The name that a whole model's folder gives each output."""
    names = read_json(path / CONFIG).get("id2label") if is_whole_model(path) else None
    return [str(names.get(str(output))) for output in range(len(names))] if names else []


def with_weights(path: Path) -> Path:
    """A checkpoint's path, or the subfolder into which PEFT saved its one named adapter."""
    if is_adapter(path) or is_whole_model(path):
        return path
    found = sorted(file.parent for file in path.glob(f"*/{ADAPTER_CONFIG}"))
    if len(found) > 1:
        raise InputError(
            f"{path} holds the adapters {listing([x.name for x in found])}, each in a subfolder. "
            "Name the subfolder of the one to study."
        )
    return found[0] if found else path


def config_file(name: str, revision: str | None = None) -> Path:
    """The configuration of a local or hub model. The hub is asked only the first time."""
    if Path(name).is_dir():
        return Path(name, CONFIG)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with error_context(f"{name!r} is no folder here, and fetching it from the Hugging Face Hub"):
        cached = try_to_load_from_cache(name, CONFIG, revision=revision)
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(name, CONFIG, revision=revision)
        )


def located(name: str) -> str:
    """A model's file or folder, or its name on the hub. An adapter there is fetched."""
    if (path := Path(name).expanduser()).exists():
        return str(with_weights(path))
    if (
        name.startswith((".", "/", "~"))
        or name.count("/") > 1
        or (path.parent.name and path.parent.exists())
    ):
        nearest = suggest(path.name, (other.name for other in path.parent.glob("*")), 1)
        raise InputError(f"The model {name} does not exist. {nearest}")
    try:
        config_file(name)
    except InputError:
        from huggingface_hub import snapshot_download

        with suppress(Exception):  # The first failure says best what is wrong.
            if is_adapter(
                path := Path(snapshot_download(name, allow_patterns=["adapter_*", "tokenizer*"]))
            ):
                return str(path)
        raise
    return name


def has_head(name: str, reads: str) -> bool:
    """Whether a whole model was saved with a head for this kind of example."""
    return any(
        x.endswith(_HEADS[reads]) for x in read_json(config_file(name)).get("architectures") or ()
    )


def declared_kind(name: str) -> str | None:
    """What a model's or an adapter's configuration says that one example is, if it does."""
    if is_adapter(Path(name)):
        return _ADAPTER_TASKS.get(read_json(Path(name, ADAPTER_CONFIG)).get("task_type") or "")
    sees = "num_channels" in read_json(config_file(name))
    return next((kind for kind in _HEADS if has_head(name, kind)), IMAGE if sees else None)


def require(library: str) -> None:
    """Refuse to go on without an optional library."""
    if find_spec(library) is None:
        raise InputError(f"This model needs {library}: pip install {library}")


def build(
    name: str,
    args: dict[str, Any],
    pretrained: bool,
    revision: str | None = None,
    reads: str = IMAGE,
) -> nn.Module:
    """A classifier in float32, or a language model in its own precision. `args` override its
    configuration."""
    if not pretrained:
        with _building(name, args, revision, reads) as (classifier, config):
            dtype = config.dtype if reads == TOKEN else torch.float32
            return classifier.from_config(config, trust_remote_code=False, dtype=dtype)
    model, report = _from_pretrained(name, args, revision, reads)
    if reads == TOKEN and (missing := sorted(report["missing_keys"])):
        raise InputError(f"{name} is no whole language model: it lacks {listing(missing)}.")
    return model


def load_folder(
    folder: Path, args: dict[str, Any], ignore: Sequence[str], reads: str = IMAGE
) -> Loaded:
    """A whole model. transformers loads it, since it may fuse or split tensors as it saves."""
    model, report = _from_pretrained(str(folder), args, None, reads)
    unfilled = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if unfilled:
        raise InputError(
            f"{len(unfilled)} tensor(s) are missing or of another shape than {CONFIG} and `args` "
            f"give: {listing(sorted(unfilled))}. Save the classifier whole, and check `args`."
        )
    ignored = sorted(report["unexpected_keys"])
    require_all_used([name for name in ignored if "pooler." not in name], ignore)
    return Loaded(
        model, (f"Ignored {len(ignored)} tensor(s): {listing(ignored)}.",) if ignored else ()
    )


def _from_pretrained(
    name: str, args: dict[str, Any], revision: str | None, reads: str
) -> tuple[nn.Module, dict[str, Any]]:
    with _building(name, args, revision, reads) as (classifier, config):
        return classifier.from_pretrained(
            name,
            config=config,
            revision=revision,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            trust_remote_code=False,
            dtype="auto" if reads == TOKEN else torch.float32,
        )


@contextmanager
def _building(
    name: str, args: dict[str, Any], revision: str | None, reads: str
) -> Iterator[tuple[Any, Any]]:
    """The class that builds classifiers, and the configuration of `name`."""
    require("transformers")
    import transformers

    with error_context(f"Building {name}"), _quiet():
        config, unknown = transformers.AutoConfig.from_pretrained(
            config_file(name, revision).parent,
            trust_remote_code=False,
            return_unused_kwargs=True,
            **args,
        )
        if unknown := sorted(set(unknown) & set(args) - {"num_labels"}):
            raise InputError(f"`args` has {unknown[0]!r}, which is not a setting of {name}.")
        yield getattr(transformers, f"AutoModel{_HEADS[reads][0]}"), config


def current_names(model: nn.Module) -> dict[str, str]:
    """For each tensor that transformers saves under an older name, its name in `model`."""
    if "transformers.modeling_utils" not in sys.modules:
        return {}
    from transformers import PreTrainedModel, core_model_loading

    found = {}
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            state, prefix = module.state_dict(), f"{path}." if path else ""
            names = {id(tensor): name for name, tensor in state.items()}
            saved = core_model_loading.revert_weight_conversion(module, state)
            same = {old: names[id(tensor)] for old, tensor in saved.items() if id(tensor) in names}
            found = {prefix + old: prefix + new for old, new in same.items() if old != new}
            break
    return found


def renamed(name: str, names: dict[str, str]) -> str:
    """`name` with its ending replaced, if `names` has it."""
    return next((start + names[end] for start, end in splits(name) if end in names), name)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence reports of missing weights, which the caller checks for itself."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
