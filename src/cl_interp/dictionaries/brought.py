"""A dictionary that the user brings: a crosscoder or a sae-lens SAE, live or saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from cl_interp.dictionaries.encoder import Encoder
from cl_interp.errors import InputError
from cl_interp.store.site import Site
from cl_interp.study.dictionary import MAX_LATENTS
from crosscoders import Crosscoder, FormatError
from crosscoders.files import CROSSCODER

SAE_CONFIG = "cfg.json"


def saved_files(folder: Path) -> list[Path]:
    """The files of the dictionary that is saved in a folder."""
    for names in ([CROSSCODER], [SAE_CONFIG, "sae_weights.safetensors"]):
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    raise InputError(
        f"{folder} holds no dictionary. Give the folder that a crosscoder's `save_pretrained` "
        "wrote, or a sae-lens SAE's `save_model`."
    )


def load_coder(folder: Path) -> Any:
    """The crosscoder or sae-lens SAE in a folder."""
    try:
        if saved_files(folder)[0].name == CROSSCODER:
            return Crosscoder.from_pretrained(folder)
        from sae_lens import SAE

        return SAE.load_from_disk(folder)
    except ImportError as error:
        raise InputError('A sae-lens SAE needs the `sae` extra: pip install ".[sae]".') from error
    except InputError:
        raise
    except (FormatError, SafetensorError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(f"The dictionary in {folder} cannot be loaded: {error}") from error


def encoder_of(coder: Any, site: Site, reads: Sequence[int] | None) -> Encoder:
    """`coder` as an encoder of the site. Unless `reads` names its checkpoints, a dictionary of
    one reads the first, and any other reads them all."""
    ours, width, known = isinstance(coder, Crosscoder), site.info.width, site.checkpoints
    inputs = coder.offset.numel() if ours else coder.cfg.d_in
    if inputs % width or (ours and coder.offset.shape[1] != width):
        raise InputError(
            f"The dictionary reads {coder.offset.shape[1] if ours else inputs} values, but "
            f"{site.name!r} has {width}."
        )
    count = inputs // width
    reads = tuple(reads or (known[:1] if count == 1 else known))
    if len(reads) != count or not set(reads) <= set(known):
        raise InputError(
            f"The dictionary reads {count} checkpoints. Under [dictionary], list {count} of 0 to "
            f"{known[-1]} as `checkpoints`, in the order that it was trained on."
        )
    encoder = Encoder(coder.to(site.store.device) if ours else coder, reads)
    if encoder.size > MAX_LATENTS:
        raise InputError(f"The dictionary has {encoder.size} latents; the limit is {MAX_LATENTS}.")
    return encoder
