"""Tasks of text: for a language model, or with labels for a classifier."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from cl_interp.data.columns import Categories, Columns, text_columns
from cl_interp.data.corpus import Corpus, TokenExamples
from cl_interp.data.sampling import shuffled
from cl_interp.data.source import Source, open_source, short_name
from cl_interp.data.text import TextExamples, Texts
from cl_interp.errors import InputError
from cl_interp.study.schema import CorpusTable
from cl_interp.study.study import Task
from cl_interp.study.values import explain

WINDOW, CLASSIFIER_WINDOW = 1024, 512
SAMPLES = {"train": (2**15, 64), "test": (2**13, 32)}
"""The fewest tokens and windows whose activations are studied, if there are as many."""
TRAINING_DOCUMENTS = 2**13
"""How many training documents, at random, those windows are drawn from."""


def text_task(
    train: Any,
    test: Any,
    tokenizer: Any,
    *,
    text: str | None = None,
    prompt: str | None = None,
    label: str | None = None,
    classes: Sequence[int] | None = None,
    separator: str = "\n",
    window: int | None = None,
    seed: int = 0,
) -> Task:
    """A task of text. Each split is a `datasets.Dataset`, a list of strings, or a list of dicts.

    `text`, `prompt` and `label` name columns. With a `label`, which holds whole numbers, the task
    is a classifier's, and otherwise a causal language model's. That is scored on the `text` alone,
    after any `prompt` and the `separator`. `window` is the most tokens that the model is given.
    """
    source = Source("the data", {"train": _dataset(train), "test": _dataset(test)})
    options = {"text": text, "prompt": prompt, "separator": separator, "window": window}
    try:
        table = CorpusTable.model_validate(options | {"source": source.name})
    except ValidationError as error:
        raise InputError(explain(error.errors()[0], {"": CorpusTable})) from error
    if label is None:
        return corpus_task(source, table, tokenizer, seed)[0]
    columns = Columns.find(source, text, label, of_text=True)
    labels = Categories.read(source, columns.label, "class").codes
    if "string" in str(source.features[columns.label]):
        raise InputError(f"The column {label!r} holds names. Give each text's label as its number.")

    def examples(split: str) -> TextExamples:
        rows = np.flatnonzero(labels[split] >= 0)
        texts = Texts(source.splits[split], rows, columns.inputs, name=f"the {split} split")
        length = window_of(tokenizer, window, None, CLASSIFIER_WINDOW)
        targets = torch.from_numpy(labels[split][rows])
        return TextExamples(texts, targets, tokenizer, length, own=True)

    return Task(examples("train"), examples("test"), classes)


def _dataset(split: Any) -> Any:
    import datasets

    if isinstance(split, datasets.Dataset):
        return split.flatten_indices()
    if isinstance(split, str | Mapping) or not len(split):
        raise InputError("A split of text is a `datasets.Dataset`, or a list of strings or dicts.")
    return datasets.Dataset.from_list([{"text": x} if isinstance(x, str) else x for x in split])


def window_of(tokenizer: Any, wanted: int | None, limit: int | None, default: int) -> int:
    """The most tokens to give a model at once, whose configuration has this `limit`."""
    most = int(min(limit or np.inf, tokenizer.model_max_length))
    if wanted is not None and wanted > most:
        raise InputError(f"`window` is {wanted}, but the model takes at most {most} tokens.")
    return wanted or min(most, default)


def read_corpus(
    table: CorpusTable, folder: Path, tokenizer: Any, seed: int, limit: int | None
) -> tuple[Task, str]:
    """The task that a study file's `[[corpus]]` describes, and a sentence on its text."""
    source = open_source(table.source, folder, table.config, domains=False)
    return corpus_task(
        replace(source, name=short_name(table.source, folder)), table, tokenizer, seed, limit
    )


def corpus_task(
    source: Source, table: CorpusTable, tokenizer: Any, seed: int, limit: int | None = None
) -> tuple[Task, str]:
    """The same, from a source that is open."""
    column, prompt = text_columns(source, table.text, table.prompt)
    train = source.train_split(table.train_split)
    test = source.test_split(table.test_split, train, None) or train
    window = window_of(tokenizer, table.window, limit, WINDOW)

    def corpus(split: str, most: int | None) -> Corpus:
        dataset = source.splits[split].select_columns([column, *filter(None, [prompt])])
        rows = _rows_where(source, split, table.where)
        rows = np.sort(rows[shuffled(len(rows), seed).numpy()[:most]])
        name = f"the {split!r} split of {source.name}" if len(source.splits) > 1 else source.name
        return Corpus(
            Texts(dataset, rows, column, prompt, table.separator, name), tokenizer, window
        )

    tested = corpus(test, table.test_documents)
    trained, parts = corpus(train, TRAINING_DOCUMENTS), (slice(None), slice(None))
    if test == train:
        trained, parts = tested, (slice(0, None, 2), slice(1, None, 2))
    task = Task(
        TokenExamples(trained, *SAMPLES["train"], seed, parts[0]),
        TokenExamples(tested, *SAMPLES["test"], seed, parts[1]),
    )
    scored = f"{column!r}, after {prompt!r}" if prompt else repr(column)
    return task, (
        f"The text is the column {scored}, in {len(tested.texts.rows):,} rows of "
        f"{tested.texts.name}, cut into windows of at most {window:,} tokens."
    )


def _rows_where(source: Source, split: str, where: Mapping[str, Sequence[int | str]]) -> np.ndarray:
    wanted = np.ones(len(source.splits[split]), bool)
    for column, values in where.items():
        found = Categories.read(source, source.column(column), column)
        wanted &= np.isin(found.codes[split], [found.code(value) for value in values])
    return np.flatnonzero(wanted)
