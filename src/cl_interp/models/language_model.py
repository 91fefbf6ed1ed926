"""A causal language model, as a classifier of prefixes: the class is the next token."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cl_interp.errors import InputError
from cl_interp.models.axes import Axes, require_tokens
from cl_interp.models.hooks import Hook, input_of
from cl_interp.models.model import Model, Reached, require_finite
from cl_interp.models.products import FastProducts
from cl_interp.models.readouts import Head, InContext, Readout
from cl_interp.models.sites import FEATURES, Sites

Prefixes = Int[Tensor, "row position"]
"""Token ids, padded on the right with negative numbers."""
_TOKENS_AT_ONCE, _LOGITS_AT_ONCE = 2048, 2**26


@dataclass(frozen=True)
class _Pass:
    """One forward pass: some texts, and the place in them at which each of some prefixes ends."""

    ids: Int[Tensor, "text position"]
    rows: Int[Tensor, " row"]
    places: tuple[Tensor, Tensor]


def _passes(prefixes: Prefixes, tokens: int) -> Iterator[_Pass]:
    """A prefix that the next row continues needs no pass of its own. Texts of like length run
    together; no token attends to the padding after it, so that needs no mask."""
    real = prefixes >= 0
    lengths, continued = real.sum(1), ((prefixes[:-1] == prefixes[1:]) | ~real[:-1]).all(1)
    starts = torch.cat([continued.new_ones(1), ~continued])
    text_of, last = starts.cumsum(0) - 1, starts.roll(-1).nonzero()[:, 0]
    waiting = lengths[last].argsort(descending=True, stable=True)
    while len(waiting):
        longest = int(lengths[last[waiting[0]]])
        texts, waiting = waiting.tensor_split([max(tokens // longest, 1)])
        texts = texts.sort().values
        rows = torch.isin(text_of, texts).nonzero()[:, 0]
        places = torch.searchsorted(texts, text_of[rows]), lengths[rows] - 1
        yield _Pass(prefixes[last[texts], :longest].clamp_min(0).long(), rows, places)


def _in_order(parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Values that come with their rows, in the order of the rows."""
    if len(parts) == 1:
        return parts[0][1]
    rows, values = (torch.cat(x) for x in zip(*parts, strict=True))
    return values[rows.argsort()]


class LanguageModel(Model):
    """Takes `Prefixes`. A site has one position for each: that of its last token. The model keeps
    its precision, and all that it returns is float32."""

    def __init__(self, model: Any, example_inputs: Prefixes) -> None:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        if head is None:
            raise InputError(
                f"A {type(model).__name__} predicts no tokens. Give a causal language model of the "
                "transformers library; or, for a classifier, give the texts' labels."
            )
        _speed_up(model)
        self.model, self.per_image, self._readouts, self._infos = model.eval(), False, {}, {}
        self.head_paths = [next(path for path, x in model.named_modules() if x is head)]
        self.sites, self._output_layer = Sites(model, input_of(head)), head
        self._tokens = min(_TOKENS_AT_ONCE, _LOGITS_AT_ONCE // head.weight.shape[0])
        self.example_inputs = self.placed(example_inputs)
        with torch.no_grad():
            self.example_logits = self.logits(self.example_inputs)
            require_finite(self.example_logits.clamp_min(0), "its logits")
            self._require_causal()

    def _require_causal(self) -> None:
        ids = self.example_inputs[:1]
        ids = ids[:, : int((ids >= 0).sum())]
        shorter = torch.cat([ids[:, :-1], torch.full_like(ids[:, :1], -1)], 1)
        if not self._alike(self.logits(shorter), self.logits(torch.cat([shorter, ids]))[:1]):
            raise InputError(
                "The model's prediction at a token depends on the tokens after it, so it is no "
                "causal language model. Masked and encoder-decoder models are not supported."
            )

    def _alike(self, first: Tensor, second: Tensor) -> bool:
        """Whether logits give the same probabilities, but for the model's rounding."""
        rounding = 0.2 if self._output_layer.weight.element_size() < 4 else 2e-3
        return bool(
            (first.log_softmax(1) - second.log_softmax(1)).nan_to_num().abs().mean() < rounding
        )

    def _forward(self, one: _Pass, hooks: Mapping[str, Hook]) -> Float[Tensor, "row output"]:
        """Only the pass's own rows get logits."""
        own = hooks.get(FEATURES, lambda h: h)
        hooks = {**hooks, FEATURES: lambda h: own(h)[one.places][None]}
        inputs: Any = {"input_ids": one.ids, "attention_mask": torch.ones_like(one.ids)}
        with FastProducts():
            return self.sites.run(hooks, **inputs, use_cache=False).logits[0].float()

    def logits(
        self, inputs: Tensor, hooks: Mapping[str, Hook] | None = None
    ) -> Float[Tensor, "image output"]:
        """The next token's logits. A hook gets whole texts, as the model has them."""
        passes = _passes(self.placed(inputs), self._tokens)
        return _in_order([(one.rows, self._forward(one, hooks or {})) for one in passes])

    @torch.no_grad()
    def scores(
        self, prefixes: Prefixes, targets: Int[Tensor, " row"]
    ) -> tuple[Float[Tensor, " row"], Int[Tensor, " row"]]:
        """Each next token's log-likelihood, and the token that the model finds likeliest."""
        targets = self.placed(targets)
        scores, predictions = torch.empty_like(targets, dtype=torch.float32), targets.clone()
        for one in _passes(self.placed(prefixes), self._tokens):
            # A few rows at a time stay in the cache.
            for rows, logits in zip(
                one.rows.split(32), self._forward(one, {}).split(32), strict=True
            ):
                scores[rows] = logits.log_softmax(1).gather(1, targets[rows, None])[:, 0]
                predictions[rows] = logits.argmax(1)
        require_finite(scores, "its logits")
        return scores.cpu(), predictions.cpu()

    def run(self, inputs: Tensor, sites: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """No logits, which are too many to keep; and each site's activations."""
        parts: dict[str, list[tuple[Tensor, Tensor]]] = {}

        def keep(site: str, one: _Pass, h: Tensor) -> Tensor:
            require_tokens(site, h.shape, one.ids.shape[1])
            parts.setdefault(site, []).append((one.rows, h[one.places][:, None].float()))
            if site == FEATURES:
                raise Reached
            return h

        for one in _passes(self.placed(inputs), _TOKENS_AT_ONCE) if sites else ():
            with suppress(Reached):
                self._forward(one, {site: partial(keep, site, one) for site in (*sites, FEATURES)})
        if silent := [site for site in sites if site not in parts]:
            raise InputError(f"The site {silent[0]!r} does not run before the head.")
        found = {site: _in_order(own) for site, own in parts.items() if site in sites}
        return torch.zeros(len(inputs), 0, device=self.device), found

    def upto(self, site: str) -> Callable[[Tensor], Tensor]:
        """The function from prefixes to a site's activations."""
        return lambda inputs: self.run(inputs, [site])[1][site]

    def axes(self, site: str) -> Axes:
        """Every site is a vector for each prefix."""
        return Axes()

    @cached_property
    def batch_size(self) -> int:
        """How many prefixes to take at once."""
        return _TOKENS_AT_ONCE

    @torch.no_grad()
    def readout(self, site: str) -> Readout | None:
        """The rest of the network after a site. The tokens that are no prefix's last keep the
        model's own activations."""
        if site == FEATURES and self.head:
            return self.head

        def rest(prefixes: Prefixes, h: Tensor) -> Tensor:
            def logits(one: _Pass) -> Tensor:
                values = h[one.rows, 0]
                return self._forward(one, {site: lambda x: x.index_put(one.places, values.to(x))})

            passes = _passes(self.placed(prefixes), self._tokens)
            return _in_order([(one.rows, logits(one)) for one in passes])

        if site not in self._readouts:
            self._readouts[site] = self._cuts(site)
        return InContext(lambda prefixes: partial(rest, prefixes)) if self._readouts[site] else None

    def _cuts(self, site: str) -> bool:
        """Whether a text's activations at the site give its logits in a pass of another text."""
        ids, kept = self.example_inputs[:1], list[Tensor]()

        def keep(h: Tensor) -> Tensor:
            kept.append(h.clone())
            return h

        own = self.logits(ids, {site: keep})
        others = ids.where(ids < 0, (ids + 1) % own.shape[1])
        error = (self.logits(others, {site: lambda _: kept[0]}) - own).abs().max()
        return bool(error <= 1e-4 * own.abs().max())

    @cached_property
    def head(self) -> Head | None:
        """The unembedding, unless the model goes on to scale or cap its logits."""
        layer = self._output_layer
        bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
        head = Head(layer.weight.detach(), bias.detach())
        with torch.no_grad():
            logits = head(self.upto(FEATURES)(self.example_inputs))
        return head if self._alike(logits, self.example_logits) else None


def _speed_up(model: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations, which torch has as one, and stores its
    weights transposed."""
    for path, module in list(model.named_modules()):
        if type(module).__name__ == "NewGELUActivation":
            model.set_submodule(path, nn.GELU("tanh"))
        elif type(module).__name__ == "Conv1D":
            module.weight.data = module.weight.data.T.contiguous().T
