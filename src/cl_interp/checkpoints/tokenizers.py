"""The one tokenizer of a study's text models, and the longest text that they take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cl_interp.checkpoints import hugging_face
from cl_interp.checkpoints.architecture import Architecture
from cl_interp.checkpoints.contents import read_json
from cl_interp.errors import InputError
from cl_interp.plugins import error_context

_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_TRIAL = "The Café's 1,204 rooms:\n  (all) empty!"


def shared_tokenizer(models: Sequence[str | Path], named: str | None = None) -> Any:
    """That of the first model, by hub name or folder, to have one; or the `named` one. Models with
    different ones are refused: their tokens could not be compared one by one."""
    hugging_face.require("transformers")
    holders = {str(model): _holder(model) for model in [*filter(None, [named]), *models]}
    found = {name: _load(name) for name in dict.fromkeys(filter(None, holders.values()))}
    if not found:
        raise InputError(
            f"{named or models[0]} holds no tokenizer. Save the model's beside it with "
            "`tokenizer.save_pretrained`, or name one as `tokenizer`."
        )
    (first, tokenizer), *others = found.items()
    for name, other in others:
        if _behaviour(other) != _behaviour(tokenizer):
            raise InputError(
                f"{first} and {name} have different tokenizers, so their tokens cannot be compared "
                "one by one. Compare models that were trained from the same one."
            )
    sizes = {model: _vocabulary_size(model) for model in holders}
    for model in (model for model, holder in holders.items() if not holder and sizes[model]):
        if sizes[model] != (sizes.get(first) or _vocabulary_size(first) or sizes[model]):
            raise InputError(
                f"{model} has a vocabulary of another size than {first}, and holds no tokenizer to "
                "show why. Save its tokenizer beside it."
            )
    return tokenizer


def _holder(model: str | Path) -> str | None:
    """Where a model's tokenizer is: with it, or with an adapter's base."""
    path = Path(model)
    if not path.exists() or any(any(path.glob(pattern)) for pattern in _FILES):
        return str(model)
    base = hugging_face.model_of(path) if hugging_face.is_adapter(path) else None
    return _holder(base) if base else None


def _load(name: str) -> Any:
    from transformers import AutoTokenizer

    with error_context(f"Loading the tokenizer of {name}"):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _behaviour(tokenizer: Any) -> tuple[dict[str, int], list[int]]:
    """A special token that was added for padding changes no text's tokens."""
    special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
    ordinary = {token: n for token, n in tokenizer.get_vocab().items() if n not in special}
    return ordinary, tokenizer(_TRIAL)["input_ids"]


def _vocabulary_size(model: str) -> int | None:
    if Path(model).exists() and not hugging_face.is_whole_model(Path(model)):
        return None
    return read_json(hugging_face.config_file(model)).get("vocab_size")


def longest_input(architecture: Architecture) -> int | None:
    """The most tokens that the network takes, if its configuration says."""
    if architecture.kind != "hf":
        return None
    config = read_json(hugging_face.config_file(architecture.name, architecture.revision))
    return config.get("max_position_embeddings") or config.get("n_positions")
