"""A text classifier of the transformers library, on padded rows of token ids."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cl_interp.models.axes import Axes, require_tokens
from cl_interp.models.heads import agree
from cl_interp.models.model import Model
from cl_interp.models.readouts import InContext, Readout
from cl_interp.models.sites import FEATURES

Ids = Int[Tensor, "text position"]
"""Token ids, padded on the right with negative numbers."""


def take_padded_ids(module: Any) -> None:
    """Change a classifier so that it is called with `Ids` alone."""
    if _with_mask in module._forward_pre_hooks.values():
        return
    if isinstance(getattr(module, "score", None), nn.Linear):
        module.score = _LastToken(module.score)
        if module.config.pad_token_id is None:  # No token is padding, so the mask alone decides.
            module.config.pad_token_id = -1
    module.register_forward_pre_hook(_with_mask, with_kwargs=True)


def _with_mask(module: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    real = args[0] >= 0
    longest, padding = int(real.sum(1).max()), getattr(module.config, "pad_token_id", None) or 0
    real = real[:, :longest]
    ids = args[0][:, :longest].long().where(real, max(padding, 0))
    if isinstance(score := getattr(module, "score", None), _LastToken):
        score.read_at((real & (ids != padding)).cumsum(1).argmax(1))
    return (), {"input_ids": ids, "attention_mask": real.long(), **kwargs}


class _LastToken(nn.Module):
    """A decoder's head scores every token, and the last one's scores are used. Scoring only that
    one gives the head a vector for each text."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.head, self._places = head, torch.zeros(0)

    def read_at(self, places: Int[Tensor, " text"]) -> None:
        """Set each text's last token. It is no setting, so it is kept out of the model's key."""
        self._places = places

    def forward(self, h: Float[Tensor, "text position width"]) -> Tensor:
        logits = self.head(h.take_along_dim(self._places[:, None, None], 1)[:, 0])
        return logits[:, None].expand(-1, h.shape[1], -1)


class TextClassifier(Model):
    """At an inner site, a short text's positions are filled by repeating its tokens after the
    first. So padding is in no mean, map or dictionary, and each text counts alike."""

    def axes(self, site: str) -> Axes:
        """A vector at "features", and elsewhere one for each token."""
        if site == FEATURES or len(self.shape(site)) == 2:
            return super().axes(site)
        require_tokens(site, self.shape(site), int((self.example_inputs >= 0).sum(1).max()))
        return Axes(class_token=True)

    def run(self, inputs: Tensor, sites: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and each site's activations at every position of the inputs."""
        logits, cache = super().run(inputs, sites)
        return logits, {site: self._filled(site, h, inputs) for site, h in cache.items()}

    def upto(self, site: str) -> Callable[[Tensor], Tensor]:
        """The function from inputs to those activations."""
        own = super().upto(site)
        return lambda inputs: self._filled(site, own(inputs), inputs)

    def _filled(self, site: str, h: Tensor, ids: Ids) -> Tensor:
        if not self.axes(site).class_token:
            return h
        later = (ids >= 0).sum(1, keepdim=True).to(h.device) - 1
        places = torch.arange(ids.shape[1], device=h.device)
        repeated = (1 + (places - 1) % later.clamp_min(1)).where((places > 0) & (later > 0), 0)
        return h.take_along_dim(repeated[..., None], 1)

    @torch.no_grad()
    def readout(self, site: str) -> Readout | None:
        """The rest of the network after a site. At an inner one it needs the texts' lengths."""
        if not self.axes(site).class_token:
            return super().readout(site)

        def rest(ids: Ids, h: Tensor) -> Tensor:
            return self.logits(ids, {site: lambda own: h[:, : own.shape[1]].to(own).clone()})

        if site not in self._readouts:
            ids = self.example_inputs
            others = ids.where(ids < 0, ids[0, 1:].max())
            self._readouts[site] = agree(rest(others, self.upto(site)(ids)), self.example_logits)
        return InContext(lambda ids: partial(rest, ids)) if self._readouts[site] else None
