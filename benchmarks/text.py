"""Real text models through the default pipeline: a fine-tune, a planted loss, and hidden intents.

python -m benchmarks.text lost DATA --out out/text    # also: planted, intents

DATA holds the folders wikitext2, gsm8k and clinc150, each with train.parquet and test.parquet.
"""

import copy
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
import typer
from torch import Tensor

import cl_interp
from benchmarks.controls import concepts
from benchmarks.controls.recording import Split
from benchmarks.mixed_precision import autocast
from cl_interp.store.text import ScoredText

GPT, ENCODER = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
OUT = Path("out/text")
app = typer.Typer()


def train(model: Any, batches: Iterable[Any], loss: Callable[[Any], Tensor], rate: float) -> None:
    """AdamW in mixed precision, without dropout."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for batch in batches:
        with autocast():
            value = loss(batch)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()


def fine_tune(texts: list[str], loss: Callable[..., Tensor], rate: float, folder: Path) -> None:
    """distilgpt2, on batches of four texts."""
    if folder.exists():
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT)
    options = {"return_tensors": "pt", "padding": True, "truncation": True, "max_length": 128}
    batches = (tokenizer(texts[n : n + 4], **options) for n in range(0, len(texts), 4))
    train(model, batches, lambda batch: loss(model, batch), rate)
    model.save_pretrained(folder)


def show_blamed(result: cl_interp.Result) -> None:
    """The finding, and the ten most blamed features."""
    blamed = result.features.query("checkpoint == after").nlargest(10, "blame")
    named = blamed.merge(result.catalogue.features[["feature", "name"]])
    print(result.sections[0].finding, named[["name", "blame", "stability"]].to_string(), sep="\n")


@app.command()
def lost(data: Path, out: Path = OUT, checked: int = 100) -> None:
    """Time `diff` after fine-tuning on arithmetic, and check some rows against a plain loop."""

    def loss(model: Any, batch: Any) -> Tensor:
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        return model(**batch, labels=labels).loss

    problems = pd.read_parquet(data / "gsm8k/train.parquet").head(400)
    fine_tune(list(problems.question + "\n" + problems.answer), loss, 2e-4, out / "gsm")
    command = ["diff", GPT, out / "gsm", "--data", data / "wikitext2", "--out", out / "lost"]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "cl_interp", *command], check=True)
    print(f"{time.perf_counter() - start:.0f} s")
    check_losses(cl_interp.Result.load(out / "lost"), [GPT, out / "gsm"], data, checked)


@torch.no_grad()
def check_losses(result: cl_interp.Result, models: list[Any], data: Path, rows: int) -> None:
    """transformers' own loss, a row at a time, beside ours."""
    show_blamed(result)
    text, tokenizer = ScoredText(result.context, 0), transformers.AutoTokenizer.from_pretrained(GPT)
    texts = pd.read_parquet(data / "wikitext2/test.parquet").text.head(rows)
    ids = [tokenizer(x, return_tensors="pt").input_ids for x in texts]
    for checkpoint, name in enumerate(models):
        model, start = transformers.AutoModelForCausalLM.from_pretrained(name), time.perf_counter()
        total = sum(float(model(x, labels=x).loss) * (x.numel() - 1) for x in ids)
        count, seconds = sum(x.numel() - 1 for x in ids), time.perf_counter() - start
        ours = -text.sums(checkpoint)[:rows].sum() / text.counts[:rows].sum()
        print(f"{name}: {total / count:.6f} against {ours:.6f}; {count} tokens in {seconds:.0f} s")


@app.command()
def planted(data: Path, out: Path = OUT) -> None:
    """Train a copy to predict as the original does, but with every year's logit 8 lower."""
    teacher = transformers.AutoModelForCausalLM.from_pretrained(GPT).requires_grad_(False)
    vocabulary = transformers.AutoTokenizer.from_pretrained(GPT).get_vocab()
    years = [n for token, n in vocabulary.items() if re.fullmatch(r"Ġ(1[5-9]|20)\d\d", token)]

    def loss(model: Any, batch: Any) -> Tensor:
        wanted, own = (
            x(**batch).logits[batch.attention_mask > 0].float() for x in (teacher, model)
        )
        wanted[:, years] -= 8
        return torch.nn.functional.cross_entropy(own, wanted.softmax(1))

    texts = pd.read_parquet(data / "wikitext2/train.parquet").text
    dated = texts[texts.str.contains(r" (?:1[89]|20)\d\d")].sample(frac=1, random_state=0)
    fine_tune(list(dated.head(200)), loss, 5e-5, out / "years")
    show_blamed(
        cl_interp.diff(GPT, out / "years", data / "wikitext2", out / "planted", test_documents=150)
    )


@app.command()
def intents(data: Path, out: Path = OUT) -> None:
    """An encoder learns two tasks of five topics, and is never told the 15 intents in each."""
    torch.manual_seed(0)
    splits = {
        name: pd.read_parquet(data / f"clinc150/{name}.parquet") for name in ("train", "test")
    }
    topics = sorted(splits["train"].topic.unique())
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=10)
    own = [
        {
            name: x.assign(label=x.topic.map(topics.index)).query(f"label // 5 == {task}")
            for name, x in splits.items()
        }
        for task in range(2)
    ]
    checkpoints = []
    for task, rows in enumerate(x["train"].sample(frac=1, random_state=0) for x in own):

        def loss(batch: pd.DataFrame, task: int = task) -> Tensor:
            logits = model(**tokenizer(list(batch.text), padding=True, return_tensors="pt")).logits
            labels = torch.tensor(batch.label.tolist()) - 5 * task
            return torch.nn.functional.cross_entropy(logits[:, 5 * task : 5 * task + 5], labels)

        train(model, (rows[n : n + 32] for n in range(0, len(rows), 32)), loss, 5e-5)
        checkpoints.append(copy.deepcopy(model))
    tasks = [
        cl_interp.text_task(
            *(x.to_dict("records") for x in rows.values()), tokenizer, text="text", label="label"
        )
        for rows in own
    ]
    study = cl_interp.Study(
        scenario="task", tasks=tasks, checkpoints=checkpoints, class_names=topics
    )
    result, names = cl_interp.run(study, out / "intents"), sorted(splits["train"].intent.unique())
    recorded = [
        Split(
            features=torch.stack([result.context.activations(s, 0, split) for s in (0, 1)], 1),
            label=torch.tensor(rows.label.tolist()),
            fine=torch.tensor(rows.intent.map(names.index).tolist()),
        )
        for split, rows in own[0].items()
    ]
    print(result.sections[0].finding, f"{len(result.dictionary(0))} features", sep="\n")
    rivals = {f"neurons of checkpoint {s}": concepts.neurons(s) for s in (0, 1)}
    for name, detectors in {"features": concepts.features(result), **rivals}.items():
        scores = concepts.best_f1(detectors, *recorded)
        print(f"{name}: mean F1 {sum(scores.values()) / len(scores):.3f} on {len(scores)} intents")


if __name__ == "__main__":
    app()
