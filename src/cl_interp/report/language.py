"""What the report says of a language model that it does not say of a classifier."""

import math

import pandas as pd

from cl_interp.catalogue.tokens import quoted
from cl_interp.report import names
from cl_interp.report.names import counted
from cl_interp.report.page import Section, Table
from cl_interp.report.sentences import listed
from cl_interp.result_files.saved import SavedResult

FAR, FEWEST = 1.0, 5
"""A token's loss rose far if by this many nats, on average over at least so many places."""
_NAMED = 3


def loss_section(result: SavedResult) -> Section:
    """Each checkpoint's loss on the test text of each task that it has reached."""
    manifest, summary = result.run.manifest, result.summary
    rows = [
        (names.checkpoint_name(manifest, s), task, loss, math.exp(min(loss, 700)), 100 * accuracy)
        for s in manifest.layout.tasks
        for task, (loss, accuracy) in enumerate(
            zip(summary["loss"][s], summary["accuracy"][s], strict=True)
        )
        if loss is not None and task in manifest.distinct_tasks
    ]
    initial = enumerate(summary.get("initial_loss", ()))
    rows[:0] = [("initial", task, x, math.exp(min(x, 700)), math.nan) for task, x in initial]
    formats = {"loss (nats)": ".4f", "perplexity": ",.1f", "likeliest token right (%)": ".1f"}
    table = pd.DataFrame(rows, columns=["model", "task", *formats])
    caption = (
        "The loss is minus the log-likelihood of a token, averaged over all that are scored in the "
        "test text. Perplexity is e to that power."
    )
    table = table.drop(columns="task") if manifest.is_one_data_set else table
    return Section("Loss", "", [Table(table, caption, formats, name="loss")])


def costliest_tokens(result: SavedResult, task: int, on_balance: bool) -> list[str]:
    """A sentence on the kinds of token that account for most of a task's rise in loss. If it lost
    nothing `on_balance`, only those count whose own loss rose far."""
    table = result.catalogue.lost_tokens
    table = table[table.task == task]
    if not on_balance:
        table = table[(table.after - table.before > FAR) & (table["count"] >= FEWEST)]
    said = [
        f"{quoted(x.token)} ({x.before:.1f} to {x.after:.1f} nats)"
        for x in table.head(_NAMED).itertuples()
    ]
    start = (
        "The tokens whose rise in loss adds up to most are"
        if on_balance
        else "But the mean hides tokens whose loss rose far, such as"
    )
    return [f"{start} {listed(said)}."] if said else []


def sample_caveat(result: SavedResult, task: int) -> str:
    """What a language model's causes and features are measured over."""
    info = result.run.tasks[task]
    return (
        f"The loss is over all {counted(info.test_tokens, 'scored token')} of the test text. Its "
        f"causes and the features are from {info.test_images:,} of them, in whole windows drawn at "
        "random."
    )
