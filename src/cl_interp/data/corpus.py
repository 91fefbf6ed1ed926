"""Text for a language model: windows of tokens, and a sample of their tokens as examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int

from cl_interp.data.examples import TOKEN, Batch, Examples
from cl_interp.data.sampling import shuffled
from cl_interp.data.text import PADDING, Texts, padded
from cl_interp.errors import InputError
from cl_interp.keys import key_of

_CHUNK_TOKENS = 2**14
FIRST_STUDIED = 2
"""The token after a window's first is predicted from that one alone, whose activations are an
attention sink: many times as large as the others, and unlike them. It is no example."""


class Window(NamedTuple):
    """Consecutive tokens of one document."""

    document: int
    tokens: list[int]
    first: int
    """The place of the first token that is scored."""


@dataclass(frozen=True, eq=False)
class Corpus:
    """Documents, each cut into windows that do not overlap."""

    texts: Texts
    tokenizer: Any
    window: int

    def windows(self, documents: Sequence[int]) -> Iterator[Window]:
        """Those of some documents, but for any with no token to score."""
        for some, texts, prompts in self.texts.blocks(documents):
            found = self.tokenizer(texts, return_offsets_mapping=any(prompts), verbose=False)
            for place, (document, tokens) in enumerate(zip(some, found["input_ids"], strict=True)):
                answer = 0
                if prompts[place]:
                    ends = (end > prompts[place] for _, end in found["offset_mapping"][place])
                    answer = next((n for n, later in enumerate(ends) if later), len(tokens))
                for start in range(0, len(tokens), self.window):
                    own, first = tokens[start : start + self.window], max(answer - start, 1)
                    if first < len(own):
                        yield Window(document, own, first)

    def chunks(self) -> Iterator["Tokens"]:
        """All scored tokens, a few windows at a time."""
        windows, size = list[Window](), 0
        for window in self.windows(self.texts.rows.tolist()):
            windows.append(window)
            if (size := size + len(window.tokens)) >= _CHUNK_TOKENS:
                yield Tokens(windows)
                windows, size = [], 0
        if windows:
            yield Tokens(windows)

    @cached_property
    def sizes(self) -> Int[np.ndarray, "window 3"]:
        """Each window's document, length, and first scored place."""
        found = (
            (x.document, len(x.tokens), x.first) for x in self.windows(self.texts.rows.tolist())
        )
        return np.fromiter(found, np.dtype((np.int64, 3)))

    @cached_property
    def vocabulary(self) -> list[str]:
        """Each token as it reads within a text. Decoded alone, many would lose their space."""
        anchor = self.tokenizer("a", add_special_tokens=False)["input_ids"][:1]
        start, *pairs = self.tokenizer.batch_decode(
            [anchor, *([*anchor, token] for token in range(len(self.tokenizer)))],
            clean_up_tokenization_spaces=False,
        )
        return [pair.removeprefix(start) for pair in pairs]


class Tokens:
    """The scored tokens of some windows, from the place `first` on."""

    def __init__(self, windows: Sequence[Window], first: int = 1) -> None:
        self.windows, self.ids = windows, padded([x.tokens for x in windows])
        starts = torch.tensor([max(x.first, first) for x in windows])
        self.scored = (self.ids >= 0) & (torch.arange(self.ids.shape[1]) >= starts[:, None])
        self.window, self.place = self.scored.nonzero().T

    def read(self, rows: Sequence[int]) -> Batch:
        """For each of these tokens, all before it in its window; and the token itself."""
        window, place = self.window[list(rows)], self.place[list(rows)]
        later = torch.arange(self.ids.shape[1]) >= place[:, None]
        return Batch(self.ids[window].masked_fill_(later, PADDING), self.ids[window, place].long())


class TokenExamples(Examples):
    """The tokens of a random choice of whole windows: as many as give `tokens`, and at least
    `windows`. They are drawn from a `part` of one shuffle, so two parts share none. An example's id
    is its place among all tokens of the corpus's windows."""

    kind = TOKEN

    def __init__(
        self, corpus: Corpus, tokens: int, windows: int, seed: int, part: slice = slice(None)
    ) -> None:
        self.corpus, self.has_prompts = corpus, corpus.texts.prompt is not None
        documents, lengths, firsts = corpus.sizes.T
        counts = lengths - np.maximum(firsts, FIRST_STUDIED)
        order = shuffled(len(counts), seed).numpy()
        if len(order := order[counts[order] > 0][part]) < 2:
            raise InputError(
                f"There is too little text in {corpus.texts.name}: {len(counts)} window(s) have a "
                "token to score. Check the column, or give more."
            )
        chosen = np.sort(order[: max(counts[order].cumsum().searchsorted(tokens) + 1, windows)])
        numbers = np.flatnonzero(np.isin(documents, documents[chosen]))
        found = corpus.windows(list(dict.fromkeys(documents[numbers].tolist())))
        wanted = zip(found, np.isin(numbers, chosen), strict=True)
        self._tokens = Tokens([window for window, keep in wanted if keep], FIRST_STUDIED)
        self.groups = self._tokens.window
        starts = torch.from_numpy(lengths.cumsum() - lengths)[chosen]
        self.ids = starts[self.groups] + self._tokens.place

    def read(self, rows: Sequence[int]) -> Batch:
        """The prefixes and next tokens at these positions."""
        return self._tokens.read(rows)

    def key(self, rows: Sequence[int]) -> str:
        """A key of their tokens."""
        return key_of(self.read(rows))
