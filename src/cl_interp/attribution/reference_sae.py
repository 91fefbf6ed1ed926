"""Lost or hidden, for a sparse autoencoder that has seen the earlier checkpoint alone."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch

import crosscoders
from cl_interp.accounts.pair import Pair
from cl_interp.attribution.feature_table import recovery_table
from cl_interp.dictionaries.brought import encoder_of, load_coder
from cl_interp.dictionaries.describing import PROBE_ROWS, fit_probes
from cl_interp.study.layout import Split


@torch.no_grad()
def reference_recovery(pair: Pair, sae: Any) -> pd.DataFrame:
    """The test of arXiv 2605.16374, with a row for each of the autoencoder's latents."""
    site, seed = pair.site, pair.store.seed

    def rows(checkpoint: int, split: Split, most: int = PROBE_ROWS) -> torch.Tensor:
        images = site.select([pair.task], split, most)
        return site.stored(checkpoint, split, images).values.flatten(0, 1)

    if sae is None:
        sae = crosscoders.train(
            rows(pair.before, "train", 2**16)[:, None], crosscoders.Config(seed=seed)
        )
    encoder = encoder_of(load_coder(sae) if isinstance(sae, Path) else sae, site, [pair.before])
    train, test = ({s: rows(s, split) for s in pair.ends} for split in ("train", "test"))
    known, wanted = encoder(train), encoder(test)
    return recovery_table(*(fit_probes(train[s], known, test[s], wanted, seed) for s in pair.ends))
