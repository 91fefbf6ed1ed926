"""The report's section on accuracy: the matrices, and the figures that papers report."""

from statistics import fmean
from typing import Any

import pandas as pd

from cl_interp.data.examples import TOKEN
from cl_interp.report import figures
from cl_interp.report.language import loss_section
from cl_interp.report.page import Block, Figure, Section, Table
from cl_interp.result_files.saved import SavedResult

SCENARIOS = {
    "task": "Task-incremental: a checkpoint chooses among the classes of the {0}'s own task.",
    "class": "Class-incremental: a checkpoint chooses among all classes that it has seen.",
    "domain": "Domain-incremental: all tasks share their outputs.",
}


def accuracy_section(result: SavedResult) -> Section:
    """The standard figures, and the matrices behind them."""
    summary = result.summary
    accuracy, metrics = summary["accuracy"], summary["metrics"]
    if (noun := result.run.manifest.kind) == TOKEN:
        return loss_section(result)
    if result.run.manifest.is_one_data_set:
        return _of_models(result)
    finding = f"The last checkpoint averages {metrics['final_accuracy']:.1%} over all tasks."
    if (forgetting := metrics["forgetting"]) is not None:
        finding += (
            f" The old tasks end {100 * forgetting:z.1f} points below their best, on average."
        )
    caption = (
        f"Read down a column to follow one task. {SCENARIOS[summary['scenario']].format(noun)}"
    )
    within, confusion = metrics["task_il_accuracy"], metrics["task_confusion"]
    blocks: list[Block | str] = [
        *batch_caveat(result),
        Table(
            _standard_figures(result), f"All on test {noun}s.", {"value": "z.1f"}, name="metrics"
        ),
        Figure(figures.accuracy_matrix(accuracy), caption, half=bool(within), name="accuracy"),
    ]
    if within and len(accuracy) > 1:
        blocks += [
            Figure(
                figures.accuracy_matrix(within),
                f"Task-IL: the same, choosing only among the classes of the {noun}'s own task.",
                half=True,
                name="accuracy-task-il",
            ),
            Figure(
                figures.task_confusion(confusion, noun),
                f"Each row is one task's test {noun}s, by the task of the class that the last "
                "checkpoint picks. Off the diagonal, tasks are confused.",
                half=True,
                name="task-confusion",
            ),
        ]
    if batched := metrics["batched"]:
        caption = (
            f"The first matrix as the framework measures it, in batches of {batched['batch_size']}."
        )
        blocks.append(
            Figure(
                figures.accuracy_matrix(batched["accuracy"]),
                caption,
                half=True,
                name="accuracy-batched",
            )
        )
    return Section("Accuracy", finding, blocks)


def _of_models(result: SavedResult) -> Section:
    manifest = result.run.manifest
    table = pd.DataFrame(
        (s, manifest.checkpoints[s].name, 100 * row[0])
        for s, row in enumerate(result.summary["accuracy"])
    ).set_axis(["checkpoint", "model", "accuracy (%)"], axis=1)
    caption = f"Each model on the same {result.run.tasks[0].test_images:,} test {manifest.kind}s."
    return Section(
        "Accuracy", "", [Table(table, caption, {"accuracy (%)": ".1f"}, name="accuracy")]
    )


def batch_caveat(result: SavedResult) -> list[str]:
    """A sentence on logits that depend on the batch, if they do."""
    if not any(x.per_image for x in result.run.manifest.checkpoints.values()):
        return []
    metrics = result.summary["metrics"]
    said = (
        "This model's answer for an image depends on the other images in its batch, and so does "
        "the accuracy that its framework logs. Here each image is run alone"
    )
    if not (batched := metrics["batched"]):
        return [f"{said}."]
    return [
        f"{said}, and the final accuracy is {metrics['final_accuracy']:.1%}. In the framework's "
        f"batches of {batched['batch_size']} it is {fmean(batched['accuracy'][-1]):.1%}, as logged."
    ]


def _standard_figures(result: SavedResult) -> pd.DataFrame:
    metrics, manifest = result.summary["metrics"], result.run.manifest

    def final(name: str) -> Any:
        return metrics[name] and fmean(metrics[name][-1])

    baseline = {"initial": "the initial model's", "chance": "chance"}
    means = "its own" if manifest.classifier == "nearest_mean" else f"all training {manifest.kind}s"
    rows = [
        ("Final accuracy (%)", metrics["final_accuracy"], "The last checkpoint's mean over tasks"),
        (
            "Average incremental accuracy (%)",
            metrics["average_incremental_accuracy"],
            f"Accuracy on all {manifest.kind}s of the tasks so far, averaged over checkpoints",
        ),
        (
            "Forgetting (points)",
            metrics["forgetting"],
            "An old task's best accuracy minus its last, averaged over old tasks",
        ),
        (
            "Backward transfer (points)",
            metrics["backward_transfer"],
            "An old task's last accuracy minus that when it was learned, averaged likewise",
        ),
        (
            "Forward transfer (points)",
            metrics["forward_transfer"],
            "A task's accuracy just before it is learned, minus "
            f"{baseline.get(metrics['forward_transfer_baseline'])}, averaged over later tasks",
        ),
        ("Task-IL accuracy (%)", final("task_il_accuracy"), "Final, among each task's own classes"),
        ("Top-5 accuracy (%)", final("top5_accuracy"), "Final, with five guesses"),
        ("Head accuracy (%)", final("head_accuracy"), "Final, with the network's own head"),
        (
            "Nearest-mean accuracy (%)",
            final("nearest_mean_accuracy"),
            f"Final, by the nearest normalised class mean (means: {means})",
        ),
    ]
    shown = [(name, 100 * value, meaning) for name, value, meaning in rows if value is not None]
    return pd.DataFrame(shown, columns=["figure", "value", "meaning"])
