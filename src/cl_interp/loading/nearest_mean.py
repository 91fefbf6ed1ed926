"""iCaRL's classifier: the class whose mean is nearest, with features and means normalised."""

from collections.abc import Iterable, Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from cl_interp.checkpoints.contents import Contents
from cl_interp.checkpoints.method_state import PROTOTYPES, method_name, saved_buffer, saved_vectors
from cl_interp.errors import InputError
from cl_interp.loading.classifier import TrainingFeatures
from cl_interp.models.readouts import Head, nearest_mean_head

_Labelled = tuple[Float[Tensor, "image width"], Int[Tensor, " image"]]


def nearest_mean(training: TrainingFeatures) -> tuple[Head, str]:
    """The classifier of one checkpoint, and a sentence on where its means came from: the first of
    saved prototypes, a saved buffer, the replayed rows, and all training images."""
    tasks = range(max(training.checkpoint.task, 0) + 1)
    seen = torch.cat([training.layout.columns(task) for task in tasks]).unique()
    contents = training.checkpoint.contents(training.model.model)
    said = "It predicts the nearest class mean, from"
    if (prototypes := _prototypes(training, contents)) is not None:
        return _from_prototypes(prototypes, seen, training), f"{said} its saved prototypes."
    if training.checkpoint.task >= 0 and (buffer := saved_buffer(contents)) is not None:
        mirror = method_name(contents) == "icarl"
        known = list(_of_buffer(training, *buffer, mirror))
        source = f"the {len(buffer[1])} images in its buffer"
        source += " and their mirror images, as in Mammoth" if mirror else ""
    else:
        known = list(_of_exemplars(training, tasks))
        source = f"{sum(len(targets) for _, targets in known)} replayed rows"
    covered = torch.cat([seen[:0], *(targets.cpu() for _, targets in known)])
    missing = seen[~torch.isin(seen, covered)]
    if not known:
        source = "all training images"
    elif len(missing):
        source += f", and all training images of the {len(missing)} classes that those lack"
    sums = _sums(known, int(seen.max()) + 1) + _sums(
        _of_classes(training, tasks, missing), int(seen.max()) + 1
    )
    return nearest_mean_head(sums), f"{said} {source}."


def _prototypes(training: TrainingFeatures, contents: Contents) -> Tensor | None:
    given, task = training.study.prototypes, training.checkpoint.task
    if given is not None and not isinstance(given, str | list | tuple):
        return torch.as_tensor(given)
    if task < 0:
        return None
    if isinstance(given, list | tuple):
        return torch.as_tensor(given[task])
    for name in [given] if given else PROTOTYPES:
        if (found := saved_vectors(contents, name)) is not None:
            return found
    if given:
        raise InputError(f"`prototypes` is {given!r}, but there is no such file or saved array.")
    return None


def _from_prototypes(prototypes: Tensor, seen: Tensor, training: TrainingFeatures) -> Head:
    """Rows are those of the outputs, or of just the classes seen."""
    width = training.of_inputs(training.model.example_inputs).shape[1]
    if prototypes.ndim != 2 or prototypes.shape[1] != width or len(prototypes) < len(seen):
        raise InputError(
            f"The prototypes have shape {tuple(prototypes.shape)}, for {len(seen)} classes and "
            f"features of width {width}. If they are compared with another vector than the head's "
            'input, name it as `head`: "proj.hook_out", or "hook_out" for the output of the model.'
        )
    prototypes = prototypes.float().cpu()
    if len(prototypes) <= seen.max():
        means = torch.zeros(int(seen.max()) + 1, width)
        prototypes = means.index_copy(0, seen, prototypes[: len(seen)])
    if not prototypes[seen].isfinite().all() or not prototypes[seen].any(1).all():
        raise InputError(
            "A class that has been learned has a prototype of zeros or NaN. Save the prototypes "
            "after they are computed for the task."
        )
    return nearest_mean_head(prototypes.nan_to_num())


def _of_buffer(
    training: TrainingFeatures, images: Tensor, targets: Tensor, mirror: bool
) -> Iterator[_Labelled]:
    inputs = training.study.examples(0, "train").from_colours(images)
    for batch in (inputs, inputs.flip(-1)) if mirror else (inputs,):
        yield training.of_inputs(batch), targets


def _of_exemplars(training: TrainingFeatures, tasks: range) -> Iterator[_Labelled]:
    study, task = training.study, training.checkpoint.task
    ids = torch.tensor(study.exemplars(task) if task >= 0 else [], dtype=torch.long)
    for old in tasks:
        if rows := torch.isin(study.examples(old, "train").ids, ids).nonzero()[:, 0].tolist():
            yield training.of_task(old, rows)


def _of_classes(training: TrainingFeatures, tasks: range, wanted: Tensor) -> Iterator[_Labelled]:
    for task in tasks:
        if torch.isin(training.layout.columns(task), wanted).any():
            features, targets = training.of_task(task)
            chosen = torch.isin(targets, wanted.to(targets))
            yield features[chosen], targets[chosen]


def _sums(parts: Iterable[_Labelled], outputs: int) -> Tensor:
    """Each class's sum of normalised features."""
    total = torch.zeros(outputs, 1)
    for features, targets in parts:
        known, h = targets.cpu() < outputs, normalize(features.float()).cpu()
        sums = h.new_zeros(outputs, h.shape[1]).index_add(0, targets.cpu()[known], h[known])
        total = total + sums
    return total
