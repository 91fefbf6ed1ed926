"""Texts in a `datasets` table, their tokens, and texts with labels as examples."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cl_interp.data.examples import TEXT, Batch, Examples
from cl_interp.errors import InputError
from cl_interp.keys import key_of

PADDING = -1
MAX_CHARACTERS = 10**7
"""The longest document. A tokenizer takes a hundred times a text's size in memory."""
_BLOCK, _SHOWN = 64, 300


@dataclass(frozen=True, eq=False)
class Texts:
    """Some rows of a `datasets.Dataset`, which stays on disk."""

    dataset: Any
    rows: Int[np.ndarray, " document"]
    column: str
    prompt: str | None = None
    """The column of a text that comes first, and is not scored."""
    separator: str = "\n"
    name: str = "the data"

    def blocks(self, rows: Sequence[int]) -> Iterator[tuple[list[int], list[str], list[int]]]:
        """A few of these rows at a time, with each one's text and the length of its prompt."""
        for start in range(0, len(rows), _BLOCK):
            some = list(rows[start : start + _BLOCK])
            table = self.dataset.data.fast_gather(some)
            texts = [text or "" for text in table[self.column].to_pylist()]
            prompts = [""] * len(texts)
            if self.prompt:
                prompts = [(x or "") + self.separator for x in table[self.prompt].to_pylist()]
            whole = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
            for row, text in zip(some, whole, strict=True):
                if len(text) > MAX_CHARACTERS:
                    raise InputError(
                        f"Row {row} of {self.name} has {len(text):,} characters, and the limit is "
                        f"{MAX_CHARACTERS:,}. Split it into several rows."
                    )
            yield some, whole, list(map(len, prompts))


def padded(rows: Sequence[Sequence[int]]) -> Int[Tensor, "row position"]:
    """Token ids, with `PADDING` after the shorter rows."""
    return pad_sequence([torch.tensor(x, dtype=torch.int32) for x in rows], True, PADDING)


class TextExamples(Examples):
    """Texts with labels. Each is cut at `window` tokens, as a classifier's training cuts it.

    Their ids are their rows in the source, unless each task has a source of its `own`.
    """

    kind = TEXT

    def __init__(
        self,
        texts: Texts,
        labels: Int[Tensor, " row"],
        tokenizer: Any,
        window: int,
        uncapped: int = 0,
        own: bool = False,
    ) -> None:
        self._texts, self._labels, self.uncapped, self._own = texts, labels, uncapped, own
        self.ids = torch.from_numpy(texts.rows)
        self._tokenizer, self._window = tokenizer, window
        self.positions = max(map(len, self._tokens(range(len(self)))), default=0)
        """The length to which every row is padded."""

    def among_tasks(self, positions: int, count: Int[Tensor, " row"]) -> "TextExamples":
        """The same, padded to the length that all tasks share. `count` runs on through them."""
        twin = copy.copy(self)
        twin.positions, twin.ids = positions, count if self._own else self.ids
        return twin

    def _tokens(self, rows: Sequence[int]) -> Iterator[list[int]]:
        for some, texts, _ in self._texts.blocks(self._texts.rows[list(rows)].tolist()):
            found = self._tokenizer(texts, truncation=True, max_length=self._window)["input_ids"]
            if [] in found:
                raise InputError(
                    f"Row {some[found.index([])]} of {self._texts.name} has a label but no text."
                )
            yield from found

    def read(self, rows: Sequence[int]) -> Batch:
        """The token ids of the texts at these positions."""
        ids = padded(list(self._tokens(rows)))
        ids = torch.nn.functional.pad(ids, (0, self.positions - ids.shape[1]), value=PADDING)
        return Batch(ids, self._labels[list(rows)])

    def key(self, rows: Sequence[int]) -> str:
        """A key of the tokens, the labels, and the texts as they are shown."""
        return key_of(self.read(rows), self.texts(rows))

    def texts(self, rows: Sequence[int]) -> list[str]:
        """The beginning of each text."""
        blocks = self._texts.blocks(self._texts.rows[list(rows)].tolist())
        return [x[:_SHOWN] + "…" * (len(x) > _SHOWN) for _, texts, _ in blocks for x in texts]
