"""Conversion to and from sae-lens, whose SAEs see the checkpoints side by side: `x.flatten(1)`."""

import copy
from tempfile import TemporaryDirectory
from typing import Any

import torch

from crosscoders.config import BATCH_TOP_K
from crosscoders.errors import ConfigError
from crosscoders.model import Crosscoder

KIND_OF = {"standard": "relu", "topk": "topk", "jumprelu": "jumprelu"}
PREFIXES = "matryoshka_widths"
"""sae-lens saves a matryoshka as a JumpReLU SAE. Its nested sizes go into the metadata."""


def to_sae_lens(coder: Crosscoder) -> Any:
    """A `sae_lens.SAE` with the same latents and reconstruction. Its `save_model` writes it."""
    import sae_lens

    encoder, directions = coder.encoder.flatten(1), coder.directions.flatten(1)
    weights = {
        "W_enc": encoder.T,
        "b_enc": coder.bias,
        "W_dec": directions,
        "b_dec": coder.offset.flatten(),
    }
    settings: dict[str, Any] = {
        "d_sae": encoder.shape[0],
        "d_in": encoder.shape[1],
        "device": str(encoder.device),
        "apply_b_dec_to_input": False,
    }
    if coder.kind == "topk":
        sae = sae_lens.TopKSAE(sae_lens.TopKSAEConfig(k=coder.k, **settings))
    elif coder.kind in ("jumprelu", *BATCH_TOP_K):
        sae = sae_lens.JumpReLUSAE(sae_lens.JumpReLUSAEConfig(**settings))
        weights["threshold"] = torch.zeros_like(coder.bias) + coder.threshold
        if coder.kind == "matryoshka":
            sae.cfg.metadata[PREFIXES] = [*coder.prefixes, len(coder.bias)]
    else:
        sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(**settings))
    sae.load_state_dict(weights)
    return sae


@torch.no_grad()
def from_sae_lens(sae: Any, checkpoints: int = 1) -> Crosscoder:
    """The crosscoder that computes what `sae` does, its input cut into so many checkpoints."""
    prefixes = getattr(sae.cfg, PREFIXES, None) or sae.cfg.metadata[PREFIXES] or ()
    sae = _for_inference(sae)
    cfg, kind = sae.cfg, KIND_OF.get(sae.cfg.architecture())
    if (
        kind is None
        or cfg.normalize_activations != "none"
        or getattr(cfg, "rescale_acts_by_decoder_norm", False)
    ):
        raise ConfigError(
            "Only standard, topk, batchtopk, matryoshka and jumprelu SAEs can be imported, with "
            f"their input scale and decoder norms folded into the weights; got {cfg}."
        )
    threshold = sae.threshold.clamp_min(0) if kind == "jumprelu" else 0.0
    if kind == "jumprelu" and len(sae.threshold.unique()) == 1:
        kind, threshold = "matryoshka" if prefixes else "batchtopk", float(sae.threshold[0].relu())
    if checkpoints < 1 or cfg.d_in % checkpoints:
        raise ConfigError(f"{cfg.d_in} inputs cannot be cut into {checkpoints} checkpoints.")
    encoder, offset = sae.W_enc.T.float(), sae.b_dec.float()
    return Crosscoder.from_tensors(
        encoder.unflatten(1, (checkpoints, -1)),
        sae.b_enc - encoder @ offset if cfg.apply_b_dec_to_input else sae.b_enc,
        sae.W_dec.unflatten(1, (checkpoints, -1)),
        offset.view(checkpoints, -1),
        kind,
        getattr(cfg, "k", None),
        threshold,
        prefixes[:-1] if kind == "matryoshka" else (),
    )


def _for_inference(sae: Any) -> Any:
    """An SAE that is in training, as sae-lens would publish it."""
    import sae_lens

    if not isinstance(sae, sae_lens.TrainingSAE):
        return sae
    with TemporaryDirectory() as folder:
        copy.deepcopy(sae).save_inference_model(folder)
        return sae_lens.SAE.load_from_disk(folder, device=str(sae.W_enc.device))
