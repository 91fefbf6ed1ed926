"""Recording a language model's log-likelihood of every token of the test text."""

from functools import partial

import torch

from cl_interp.data.corpus import Corpus, TokenExamples, Tokens
from cl_interp.devices import Team
from cl_interp.keys import key_of
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.progress import progress
from cl_interp.store.manifest import FORMAT, LOSSES, TOKENS, VOCABULARY, CheckpointInfo, entry
from cl_interp.store.shards import Shard, Shards


def record_losses(
    loaded: LoadedStudy, checkpoints: dict[int, CheckpointInfo], shards: Shards, team: Team
) -> dict[str, list[str]]:
    """The manifest's entries for each task's text, and for its losses at the checkpoints that have
    reached it and at the initial one. None for a study of anything else."""
    entries: dict[str, list[str]] = {}
    corpora = {}
    for task in loaded.study.layout.tasks:
        if not isinstance(examples := loaded.study.examples(task, "test"), TokenExamples):
            return {}
        corpora[task] = examples.corpus
        entries[entry(task, "test", TOKENS)] = [
            shards.keep(_text(chunk)) for chunk in examples.corpus.chunks()
        ]
    entries[entry(0, "test", VOCABULARY)] = [
        shards.keep(Shard(meta={"tokens": corpora[0].vocabulary}))
    ]
    for id, info in checkpoints.items():
        for task, corpus in corpora.items():
            if id < 0 or task <= loaded.study.layout.task_of(id):
                keys = [
                    key_of(FORMAT, x, info.key, LOSSES)
                    for x in entries[entry(task, "test", TOKENS)]
                ]
                entries[entry(task, "test", LOSSES, id)] = keys
                _score(loaded, id, corpus, keys, shards, team)
    team.wait()
    return entries


def _text(chunk: Tokens) -> Shard:
    real = chunk.ids >= 0
    tensors = {
        "tokens": chunk.ids[real],
        "lengths": real.sum(1),
        "counts": chunk.scored.sum(1),
        "documents": torch.tensor([window.document for window in chunk.windows]),
    }
    return Shard(tensors)


def _score(
    loaded: LoadedStudy, id: int, corpus: Corpus, keys: list[str], shards: Shards, team: Team
) -> None:
    if not (absent := {key for key in team.share(keys) if key not in shards}):
        return
    model, name = loaded.model(id), loaded.study.checkpoint(id).name

    def losses(chunk: Tokens) -> Shard:
        batch, real = chunk.read(range(len(chunk.place))), chunk.ids >= 0
        scores, predictions = torch.full(real.shape, torch.nan), torch.full_like(chunk.ids, -1)
        found, likeliest = model.scores(*batch)  # type: ignore[attr-defined]
        scores[chunk.scored], predictions[chunk.scored] = found, likeliest.int()
        tensors = {
            "log_likelihood": scores[real],
            "prediction": predictions[real],
            "sums": scores.double().nansum(1),
            "right": (chunk.scored & (predictions == chunk.ids)).sum(1),
        }
        return Shard(tensors)

    chunks = progress(corpus.chunks(), f"Scoring the text with {name}", "chunks", len(keys))
    with loaded.error_context(id):
        for key, chunk in zip(keys, chunks, strict=True):
            if key in absent:
                shards.cached(key, partial(losses, chunk))
