"""Lost or hidden, for a sparse autoencoder that has seen the earlier checkpoint alone."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import crosscoders
from cl_interp.accounts.feature_table import recovery_table
from cl_interp.dictionaries.pair import Pair
from cl_interp.errors import InputError


@torch.no_grad()
def anchored_recovery(pair: Pair, sae: Any) -> pd.DataFrame:
    """The test of arXiv 2605.16374, with a row for each of the autoencoder's latents."""
    if sae is None:
        images = pair.select([pair.task], "train", 2**16)
        rows = pair.stored(pair.before, "train", images, centred=False).flatten(0, 1)
        sae = crosscoders.train(rows[:, None], crosscoders.Config(seed=pair.context.seed))
    elif isinstance(sae, Path):
        from sae_lens import SAE

        sae = SAE.load_from_disk(sae)
    ours = isinstance(sae, crosscoders.Crosscoder)
    width = sae.offset.numel() if ours else sae.cfg.d_in
    if width != pair.info.width:
        raise InputError(
            f"The autoencoder reads {width} values, but {pair.site!r} has {pair.info.width}."
        )

    def encode(rows: Tensor) -> Tensor:
        return sae.encode(rows[:, :1] if ours else rows[:, 0].to(sae.device)).to(rows)

    return recovery_table(pair, encode, centred=False)
