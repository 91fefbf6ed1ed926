"""Growing a head, so that a checkpoint has outputs for the classes that it is about to learn."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cl_interp.analyses.ntk.tangent import NetworkKernel, matching
from cl_interp.models.model import Model
from cl_interp.models.sites import FEATURES


def padded(logits: Float[Tensor, "image had"], outputs: int) -> Float[Tensor, "image output"]:
    """Exactly `outputs` columns, with zero for any that the model lacks or masks with −inf."""
    return nn.functional.pad(logits.nan_to_num(neginf=0), (0, outputs - logits.shape[1]))


def grown_kernel(network: Model, outputs: int, parameters: Sequence[str]) -> NetworkKernel:
    """The kernel of a network whose missing outputs are new rows of its head, all zero."""
    model = _Grown(network, outputs)
    names = [f"model.{name}" for name in matching(network.model, parameters)]
    # The whole graph of a batch is held, where a plain pass holds one layer.
    return NetworkKernel(model, [*names, "rows"], batch_size=max(2, network.batch_size // 4))


class _Grown(nn.Module):
    def __init__(self, network: Model, outputs: int) -> None:
        super().__init__()
        self.network, self.model = network, network.model
        with torch.no_grad():
            features = network.upto(FEATURES)(network.example_inputs)
        self.rows = nn.Linear(features.shape[-1], outputs, device="meta", dtype=features.dtype)
        self.rows.to_empty(device=features.device)
        for weight in self.rows.parameters():
            nn.init.zeros_(weight)
        self.had = padded(network.example_logits[:1].isfinite().float(), outputs).bool()

    def forward(self, inputs: Tensor) -> Tensor:
        logits, cache = self.network.run(inputs, [FEATURES])
        own = padded(logits, self.rows.out_features)
        return own.where(self.had, self.rows(cache[FEATURES].flatten(1)))
