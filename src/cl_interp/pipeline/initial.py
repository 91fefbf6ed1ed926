"""What the initial model knew, as a study of its own: one data set, and every checkpoint on it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from cl_interp.analyses.probes.logistic import fit_standardised_probe
from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.errors import InputError
from cl_interp.loading.classifier import TrainingFeatures
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.models.readouts import Head, widened
from cl_interp.study.study import InitialData, Study


def initial_study(loaded: LoadedStudy, known: InitialData) -> Study:
    """Its checkpoint 0 is the initial model, and `t + 1` that after task `t`. All are read by one
    head: the initial model's own, or a probe on its features."""
    study, ids = loaded.study, [-1, *loaded.study.layout.tasks]
    checkpoints = [
        Checkpoint(partial(loaded.plain_module, id), task=place, name=study.checkpoint(id).name)
        for place, id in enumerate(ids)
    ]
    settings: dict[str, Any] = study.settings() | {
        "scenario": "domain",
        "pairs": [(0, 1 if study.pairs == "next" else len(ids) - 1)],
        "analyses": [],
        "check": False,
        "title": None,
        "data_name": known.name,
    }
    head = (
        "The initial model's head" if known.outputs else "A probe on the initial model's features"
    )
    return Study(
        tasks=[known] * len(ids),
        checkpoints=checkpoints,
        outputs=known.outputs or "learned",
        head=study.head,
        axes=study.axes,
        classifier=InitialHead(own=known.outputs is not None),
        prompt_keys=[],
        class_names=known.class_names,
        preprocessing=f"{head} reads every checkpoint.",
        **settings,
    )


class InitialHead:
    """The classifier of every checkpoint. The initial one is loaded first, and settles it."""

    def __init__(self, own: bool) -> None:
        self._own, self._head = own, list[Head]()

    def __call__(self, training: TrainingFeatures) -> Callable[[Tensor], Tensor]:
        if not self._head:
            self._head.append(self._of_initial(training))
        head, width = self._head[0], training.of_inputs(training.model.example_inputs).shape[1]
        return widened(head, head.weight.shape[1], width)

    def _of_initial(self, training: TrainingFeatures) -> Head:
        if not self._own:
            return fit_standardised_probe(*training.of_task(0))
        if training.model.head is None:
            raise InputError(
                "The initial model's head is neither linear nor cosine, so it cannot read the "
                "later checkpoints. In [initial_data], leave `outputs` out."
            )
        return training.model.head
