"""A loaded checkpoint as its method predicts with it: with its arguments and its classifier."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from cl_interp.checkpoints.checkpoint import Checkpoint, Loaded
from cl_interp.data.examples import TEXT, TOKEN
from cl_interp.loading.classifier import TrainingFeatures, correct_bias, predict_with
from cl_interp.loading.nearest_mean import nearest_mean
from cl_interp.models.arguments import task_parameter, with_arguments
from cl_interp.models.language_model import LanguageModel
from cl_interp.models.methods import expose_method
from cl_interp.models.model import Model
from cl_interp.models.readouts import Head
from cl_interp.models.text_classifier import TextClassifier, take_padded_ids
from cl_interp.study.study import HEAD, Study

Classifier = tuple[Callable[[Tensor], Tensor], str]
"""A function from features to logits, and a sentence on what it is."""


def is_told_task(module: nn.Module, study: Study) -> bool:
    """Whether the model is told each image's task. In the other scenarios no method knows that,
    and a `forward` that takes a task is given the checkpoint's newest."""
    name = task_parameter(module)
    return study.scenario == "task" and name is not None and name not in study.forward_args


def view_of(module: nn.Module, study: Study, task: int, inputs: Tensor) -> nn.Module:
    """The module as it runs for a task, taking a batch alone."""
    if study.kind == TEXT:
        take_padded_ids(module)
    layout = study.layout
    columns = layout.columns(task).unique() if is_told_task(module, study) else None
    outputs = max(int(layout.columns(other).max()) for other in layout.tasks) + 1
    return with_arguments(module, study.forward_args, task, inputs, columns, outputs)


@dataclass(eq=False)
class Predictor:
    """Makes one `Model` of a checkpoint, or one for each task if it is told the task."""

    study: Study
    checkpoint: Checkpoint
    loaded: Loaded
    example_inputs: Tensor
    classifiers: dict[int, Classifier]
    """By task. They outlast the model, so that loading it again fits nothing."""
    _models: dict[int, Model] = field(default_factory=dict)
    _replaced: dict[int, Head | None] = field(default_factory=dict)

    @property
    def told_task(self) -> bool:
        """Whether its logits depend on the task that it is told."""
        return is_told_task(self.loaded.model, self.study)

    @property
    def tasks(self) -> range:
        """The tasks that have a `Model` of their own."""
        newest = max(self.checkpoint.task, 0)
        return range(0 if self.told_task else newest, newest + 1)

    def model(self, task: int | None = None) -> Model:
        """The model for a task's images. A task that it has not learned is run as its newest."""
        task = task if task is not None and task in self.tasks else self.tasks[-1]
        if task not in self._models:
            self._models[task] = self._built(task)
        return self._models[task]

    def notes(self) -> list[str]:
        """What a reader should know of how it was loaded and is run."""
        model, notes = self.model(), list(self.loaded.notes)
        if name := task_parameter(self.loaded.model):
            given = self.study.forward_args.get(name, self.tasks[-1])
            notes.append(
                f"Its `{name}` is {'the task of each image' if self.told_task else given}."
            )
        if model.per_image:
            notes.append("Its logits depend on the batch, so each image was run alone.")
        if self.tasks[-1] in self.classifiers:
            notes.append(self.classifiers[self.tasks[-1]][1])
        if self._corrections is not None:
            notes.append("Its logits are corrected by the study's `bias_correction`.")
        return notes

    def head(self) -> Head | None:
        """What it predicts with, if that is affine or cosine."""
        return self._joined({task: self.model(task).head for task in self.tasks})

    def unused_head(self) -> Head | None:
        """The saved head, if a classifier takes its place."""
        for task in self.tasks:
            self.model(task)
        return self._joined({task: self._replaced.get(task) for task in self.tasks})

    def _joined(self, heads: dict[int, Head | None]) -> Head | None:
        """One head with each task's own rows."""
        found = {task: head for task, head in heads.items() if head is not None}
        newest = heads[self.tasks[-1]]
        if newest is None or len(found) < len(heads) or len({x.cosine for x in found.values()}) > 1:
            return None
        weight, bias = newest.weight.clone(), newest.bias.clone()
        for task in self.tasks[:-1]:
            rows = self.study.layout.columns(task)
            if rows.max() >= min(len(weight), len(found[task].weight)):
                return None
            weight[rows], bias[rows] = found[task].weight[rows], found[task].bias[rows]
        return replace(newest, weight=weight, bias=bias)

    @property
    def _corrections(self) -> Tensor | None:
        corrections, task = self.study.corrections, self.checkpoint.task
        return corrections[task] if corrections and task >= 0 else None

    def _built(self, task: int) -> Model:
        study = self.study
        expose_method(self.loaded.model, study.head or "")
        model = self._wrapped(view_of(self.loaded.model, study, task, self.example_inputs))
        if study.classifier != HEAD:
            self._replaced[task] = model.head
            if task not in self.classifiers:
                self.classifiers[task] = self._fitted(model)
            predict_with(self.classifiers[task][0], model)
            model = self._wrapped(model.model, model.head_paths)
        if self._corrections is not None:
            correct_bias(model, study.layout, self._corrections)
            model = self._wrapped(model.model, model.head_paths)
        return model

    def _fitted(self, model: Model) -> Classifier:
        training = TrainingFeatures(self.checkpoint, self.study, model)
        if callable(self.study.classifier):
            return self.study.classifier(training), "It predicts by the study's `classifier`."
        return nearest_mean(training)

    def _wrapped(self, module: nn.Module, head: list[str] | None = None) -> Model:
        model: Model
        if self.study.kind == TOKEN:
            model = LanguageModel(module, self.example_inputs)
        else:
            kind = TextClassifier if self.study.kind == TEXT else Model
            model = kind(module, self.example_inputs, head or self.study.head, self.study.axes)
            model.isolate_images()
        if self.study.batch_size:
            model.batch_size = self.study.batch_size
        return model
