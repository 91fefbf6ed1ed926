"""What the report shows of a language model's text: tokens in their context, the passages and
tokens that lost most, and what each feature fires on and promotes."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

import crosscoders
from cl_interp.attribution.on_images import OnImages
from cl_interp.catalogue.entries import largest
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.models.sites import FEATURES
from cl_interp.store.site import Site
from cl_interp.store.store import Store
from cl_interp.store.text import ScoredText, vocabulary

BEFORE, AFTER = 20, 4
"""How many tokens are shown before the one that is predicted, and after it."""
PASSAGES, PASSAGE_TOKENS, FEWEST_TOKENS = 30, 400, 16
LISTED, PROMOTED, NAMED, NAMING_SHARE = 200, 10, 3, 0.1
_AROUND = torch.arange(-BEFORE, AFTER + 1)


def _in_context(
    text: ScoredText, places: Int[Tensor, "row place"], shown: Tensor, words: Sequence[str]
) -> dict[str, list]:
    """The `text` of the tokens that are `shown`, and each one's `change` in loss."""
    places = places.clamp(0, int(text.bounds[-1]) - 1)
    before, after = (
        text.scores(s, places) for s in (text.task, text.store.manifest.later(text.task))
    )
    tokens = text.tokens(places)
    return {
        "text": [
            [words[x] for x in row[own].tolist()] for row, own in zip(tokens, shown, strict=True)
        ],
        "change": [row[own].tolist() for row, own in zip(before - after, shown, strict=True)],
    }


def _around(text: ScoredText, rows: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The places around these test examples, which of them are in the same window, and its
    number."""
    ids = text.store.rows(text.task, "test").ids[list(rows)]
    window, places = torch.searchsorted(text.bounds, ids, right=True) - 1, ids[:, None] + _AROUND
    return (
        places,
        (places >= text.bounds[window, None]) & (places < text.bounds[window + 1, None]),
        window,
    )


def token_table(store: Store, examples: pd.DataFrame) -> pd.DataFrame:
    """For each example: its `text` and `change`, the place in those `at` which it stands, and from
    its task's checkpoint on, its `loss` and the token `expected`."""
    words, parts = vocabulary(store), []
    for task, own in examples.groupby("task"):
        text, rows = ScoredText(store, int(task)), own.row.tolist()
        places, shown, window = _around(text, rows)
        ids, checkpoints = places[:, BEFORE], store.layout.tasks[task:]
        expected = torch.stack([text.predictions(s, ids) for s in checkpoints], 1).tolist()
        columns = {
            "id": text.documents[window].numpy(),
            "picture": None,
            "at": shown[:, :BEFORE].sum(1).numpy(),
            "loss": torch.stack([-text.scores(s, ids) for s in checkpoints], 1).tolist(),
            "expected": [[words[x] for x in row] for row in expected],
        }
        parts.append(
            pd.DataFrame(
                {"task": task, "row": rows, **columns, **_in_context(text, places, shown, words)}
            )
        )
    return pd.concat(parts, ignore_index=True)


def passage_table(store: Store) -> pd.DataFrame:
    """The windows of each old task whose loss rose most, of all its test text."""
    words, parts = vocabulary(store), []
    for task in sorted({before for before, _ in store.manifest.pairs}):
        text = ScoredText(store, task)
        before, after = (-text.sums(s) / text.counts for s in (task, store.manifest.later(task)))
        long = text.counts >= min(FEWEST_TOKENS, int(text.counts.median()))
        worst = (
            (after - before).where(long, -torch.inf).topk(min(PASSAGES, int(long.sum()))).indices
        )
        places = text.bounds[worst, None] + torch.arange(PASSAGE_TOKENS)
        columns = {
            "document": text.documents,
            "tokens": text.counts,
            "before": before,
            "after": after,
        }
        shown = _in_context(text, places, places < text.bounds[worst + 1, None], words)
        parts.append(
            pd.DataFrame(
                {"task": task} | {name: x[worst].numpy() for name, x in columns.items()} | shown
            )
        )
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def lost_token_table(store: Store) -> pd.DataFrame:
    """The kinds of token that cost each old task most: their `count` in all its test text, their
    mean loss `before` and `after`, and their `part` of the rise in the task's loss."""
    words, parts = vocabulary(store), []
    for task in sorted({before for before, _ in store.manifest.pairs}):
        text = ScoredText(store, task)
        sums = torch.zeros(len(words), 3, dtype=torch.float64)
        for tokens, *scores in text.chunks(task, store.manifest.later(task)):
            scored = ~scores[0].isnan()
            values = torch.stack([scored, *(-x.double() for x in scores)], 1)
            sums.index_add_(0, tokens[scored], values[scored])
        count, before, after = sums.T.numpy()
        table = pd.DataFrame({"task": task, "token": words, "count": count.astype(int)})
        table = table.assign(
            before=before / np.maximum(count, 1), after=after / np.maximum(count, 1)
        )
        table["part"] = (after - before) / count.sum()
        parts.append(table[table.part > 0].nlargest(LISTED, "part"))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def firing_table(store: Store, entries: pd.DataFrame) -> pd.DataFrame:
    """For each feature and `token` at which it fires, that token's `share` of its activation."""
    words, parts = np.array(vocabulary(store), object), []
    for task, own in entries.groupby("task"):
        ids = store.rows(int(task), "test").ids[own.row.to_numpy().copy()]
        parts.append(own.assign(token=words[ScoredText(store, int(task)).tokens(ids - 1).numpy()]))
    table = pd.concat(parts or [entries.assign(token="")])
    table = table.groupby(["feature", "token"], as_index=False).value.sum()
    return table.assign(share=table.value / table.groupby("feature").value.transform("sum")).drop(
        columns="value"
    )


def promoted_table(
    site: Site, dictionary: Dictionary, seen: Mapping[int, OnImages]
) -> pd.DataFrame:
    """The tokens whose logits each feature raises most at the first checkpoint: by how much above
    the mean logit, `before` and at the last one `after`."""
    store, ends = site.store, (0, site.checkpoints[-1])
    heads, words = [store.head(s) for s in ends], np.array(vocabulary(store), object)
    if heads[0] is None or heads[1] is None:
        return pd.DataFrame(columns=["feature", "token", "before", "after"])
    weights = [head.weight[: store.layout.vocabulary].float() for head in heads if head]
    directions, parts = [_at_the_head(site, dictionary, seen, s) for s in ends], []
    for some in torch.arange(len(dictionary)).split(256):
        before, after = (x[some] @ weight.T for x, weight in zip(directions, weights, strict=True))
        top = before.topk(min(PROMOTED, before.shape[1])).indices
        columns = {
            name: (x.gather(1, top) - x.mean(1, keepdim=True)).flatten().numpy()
            for name, x in {"before": before, "after": after}.items()
        }
        features = some.repeat_interleave(top.shape[1]).numpy()
        parts.append(
            pd.DataFrame({"feature": features, "token": words[top.flatten().numpy()], **columns})
        )
    return pd.concat(parts, ignore_index=True)


def _at_the_head(
    site: Site, dictionary: Dictionary, seen: Mapping[int, OnImages], checkpoint: int
) -> Float[Tensor, "feature width"]:
    """Each feature's direction in the head's input. From an inner site, that is by least squares
    on the test tokens."""
    if site.name == FEATURES:
        return dictionary.directions[checkpoint, :, : site.width(checkpoint)].cpu()
    batches = (
        (found.latents.to_dense(), site.store.activations(checkpoint, task, "test"))
        for task, found in seen.items()
    )
    return crosscoders.least_squares(batches)[0]


def quoted(token: str) -> str:
    """A token in a sentence. Its spaces and line breaks show, but for the space before a word."""
    shown = token.strip() if token.removeprefix(" ").isalnum() else token
    return "“" + shown.replace(" ", "␣").replace("\n", "↵") + "”"


def feature_names(firing: pd.DataFrame, promoted: pd.DataFrame) -> pd.Series:
    """By feature, the tokens at which it mostly fires, and after an arrow those that it
    promotes."""

    def listed(table: pd.DataFrame, column: str) -> pd.Series:
        leading = largest(table, column, "feature", NAMED)
        words = leading.token.map(quoted)
        return words.groupby(leading.feature).agg(" ".join).reindex(firing.feature.unique())

    at = listed(firing[firing.share >= NAMING_SHARE], "share").fillna("many tokens")
    return at if promoted.empty else at + " → " + listed(promoted, "before")


def highlights(store: Store, examples: pd.DataFrame, seen: Mapping[int, OnImages]) -> pd.Series:
    """For each example of a feature, a byte for each token of its `text`: the feature's value
    there, as a share of its greatest."""
    found = pd.Series(None, examples.index, dtype=object)
    peaks = examples.groupby("feature").value.transform("max")
    for task, own in examples.groupby("task"):
        ids, latents = store.rows(int(task), "test").ids, seen[int(task)].latents.to_dense()
        places, shown, _ = _around(ScoredText(store, int(task)), own.row.tolist())
        # The example whose prefix ends with a token is the one that predicts the next.
        rows = torch.searchsorted(ids, places + 1).clamp_max(len(ids) - 1)
        values = latents[rows, torch.tensor(own.feature.tolist())[:, None]] * (
            ids[rows] == places + 1
        )
        levels = (
            (255 * values / torch.tensor(peaks[own.index].tolist())[:, None]).clamp(0, 255).byte()
        )
        found[own.index] = [
            row[mask].numpy().tobytes() for row, mask in zip(levels, shown, strict=True)
        ]
    return found
