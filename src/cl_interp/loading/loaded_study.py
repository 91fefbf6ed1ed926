"""A study's decoded inputs and loaded models, each made as seldom as can be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from weakref import WeakValueDictionary

import psutil
import torch
from torch import Tensor, nn

from cl_interp.checkpoints.checkpoint import Loaded
from cl_interp.checkpoints.snapshots import require_faithful
from cl_interp.data.examples import IMAGE, TOKEN, Batch
from cl_interp.data.sampling import shuffled
from cl_interp.devices import chosen_device
from cl_interp.errors import InputError
from cl_interp.loading.predictor import Classifier, Predictor, view_of
from cl_interp.metrics import ACCURACY
from cl_interp.models.model import Model
from cl_interp.models.outputs import logits_of
from cl_interp.study.layout import Split
from cl_interp.study.study import Study

SAMPLE = 256
_KEPT_SAMPLE_BYTES = 2**29


class LoadedStudy:
    """Keeps the models that fit in a third of free memory, and loads the others each time."""

    def __init__(self, study: Study) -> None:
        self.study, self.device = study, chosen_device(study.device)
        # A model that is not kept is still found for as long as anything else holds it.
        self._models: WeakValueDictionary[tuple[int, int | None], Model] = WeakValueDictionary()
        self._predictors: WeakValueDictionary[int, Predictor] = WeakValueDictionary()
        self._kept: list[Predictor] = []
        self._classifiers: dict[int, dict[int, Classifier]] = {}
        self._samples: dict[int, Batch] = {}
        cuda = self.device.type == "cuda"
        free = (
            torch.cuda.mem_get_info(self.device)[0] if cuda else psutil.virtual_memory().available
        )
        self._room = free // 3

    def sample_rows(self, task: int) -> list[int]:
        """Positions spread over a task's test split, for checks."""
        return shuffled(len(self.study.examples(task, "test")), seed=0)[:SAMPLE].tolist()

    def sample(self, task: int) -> Batch:
        """The examples at `sample_rows`."""
        if task in self._samples:
            return self._samples[task]
        batch = self.read(task, "test", self.sample_rows(task))
        if (len(self._samples) + 1) * batch.inputs.nbytes <= _KEPT_SAMPLE_BYTES:
            self._samples[task] = batch
        return batch

    @cached_property
    def example_inputs(self) -> Tensor:
        """A few inputs on which to try a model: of the first task, and of the last."""
        first, last = (self.sample(task).inputs for task in (0, len(self.study.tasks) - 1))
        alike = len(self.study.tasks) > 1 and first.shape[1:] == last.shape[1:]
        return torch.cat([first[:4], last[:4]]) if alike else first[:8].clone()

    def read(self, task: int, split: Split, rows: Sequence[int]) -> Batch:
        """Decode and check these examples, but for any that the sample already holds."""
        if split == "train" or task not in self._samples:
            return self._decode(task, split, rows)
        held = self.sample_rows(task)
        fresh = sorted(set(rows) - set(held))
        parts = [self._samples[task], *([self._decode(task, split, fresh)] if fresh else [])]
        place = {row: i for i, row in enumerate(held + fresh)}
        order = [place[row] for row in rows]
        return Batch(*(torch.cat(column)[order] for column in zip(*parts, strict=True)))

    def _decode(self, task: int, split: Split, rows: Sequence[int]) -> Batch:
        batch = self.study.examples(task, split).read(rows)
        classes = self.study.layout.classes[task]
        if classes and (strangers := set(batch.labels.unique().tolist()) - set(classes)):
            raise InputError(
                f"The {split} data of task {task} has the label {min(strangers)}, which is not "
                f"among its classes, {list(classes)}."
            )
        return batch

    def model(self, checkpoint: int, task: int | None = None) -> Model:
        """The checkpoint with this id, ready to run. A model that is told the task of its images
        is told `task`, by default its newest."""
        if model := self._models.get((checkpoint, task)):
            return model
        predictor = self.predictor(checkpoint)
        with self.error_context(checkpoint), torch.random.fork_rng(devices=[]):
            model = predictor.model(task)
        for alike in [task] if predictor.told_task else [None, *self.study.layout.tasks]:
            self._models[checkpoint, alike] = model
        return model

    def predictor(self, checkpoint: int) -> Predictor:
        """The checkpoint with this id, loaded."""
        if predictor := self._predictors.get(checkpoint):
            return predictor
        inputs = self.example_inputs
        with self.error_context(checkpoint), torch.random.fork_rng(devices=[]):
            predictor = self._predictors[checkpoint] = self._load(checkpoint, inputs)
        size = sum(weight.nbytes for weight in predictor.loaded.model.parameters())
        if size <= self._room:
            self._kept.append(predictor)
            self._room -= size
        return predictor

    def keeps(self, checkpoint: int) -> bool:
        """Whether a checkpoint that has been loaded stays in memory."""
        return any(x.checkpoint.id == checkpoint for x in self._kept)

    def plain_module(self, id: int) -> nn.Module:
        """A checkpoint loaded afresh. It takes a batch alone, and predicts with its own head."""
        newest = max(self.study.checkpoint(id).task, 0)
        return view_of(self._read(id).model, self.study, newest, self.example_inputs)

    def _read(self, id: int) -> Loaded:
        checkpoint = self.study.checkpoint(id)
        return checkpoint.load(lambda module: self._accuracy(module, max(checkpoint.task, 0)))

    def _load(self, id: int, inputs: Tensor) -> Predictor:
        checkpoint, loaded = self.study.checkpoint(id), self._read(id)
        module = loaded.model.to(self.device).requires_grad_(False)
        if self.study.kind != TOKEN and any(x.element_size() < 4 for x in module.parameters()):
            module.float()
        if isinstance(checkpoint.source, nn.Module) and self.study.kind == IMAGE:
            require_faithful(module, checkpoint.source, inputs)
        fitted = self._classifiers.setdefault(id, {})
        return Predictor(self.study, checkpoint, loaded, inputs, fitted)

    @contextmanager
    def error_context(self, index: int) -> Iterator[None]:
        """Name the checkpoint in any complaint about it."""
        name = self.study.checkpoint(index).name
        try:
            yield
        except InputError as error:
            raise InputError(str(error) if name in str(error) else f"{name}: {error}") from error

    @torch.no_grad()
    def _accuracy(self, model: nn.Module, task: int) -> float:
        if (layout := self.study.layout).vocabulary:
            return 0.0
        inputs, labels = self.sample(task)
        model = view_of(model.eval().to(self.device), self.study, task, inputs[:2])
        logits = torch.cat([logits_of(model(x.to(self.device))).cpu() for x in inputs.split(64)])
        if logits.shape[1] <= layout.choices(task, task).max():
            return 0.0
        return float(
            ACCURACY.score(logits, layout.targets(labels), layout.choices(task, task)).mean()
        )


def require_loaded(loaded: LoadedStudy | None) -> LoadedStudy:
    """Refuse a step that needs the study itself, where only its folder is at hand."""
    if loaded is None:
        raise InputError(
            "This step needs the models and images, which the folder does not hold. Run the "
            "study itself: its study file, its `Study`, or `Recorder.run()`."
        )
    return loaded
