"""A checkpoint on disk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from cl_interp.checkpoints import hugging_face
from cl_interp.checkpoints.adapters import adapter_doubts, merge_adapter, random_start
from cl_interp.checkpoints.architecture import Architecture
from cl_interp.checkpoints.checkpoint import Checkpoint, Loaded
from cl_interp.checkpoints.contents import Contents, contents_of, read_contents, weight_files
from cl_interp.checkpoints.key_mapping import Filled, load_state
from cl_interp.checkpoints.mismatches import (
    random_tensors,
    require_whole_width,
    tensors_of,
    unsaved_layers,
)
from cl_interp.checkpoints.names import listing
from cl_interp.checkpoints.snapshots import copied
from cl_interp.data.examples import TOKEN
from cl_interp.data.randomness import random_state_kept, seed_all
from cl_interp.errors import InputError
from cl_interp.keys import file_key, key_of
from cl_interp.plugins import error_context


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedCheckpoint(Checkpoint):
    """A checkpoint whose `source` is a file of weights, or a Hugging Face or PEFT folder."""

    architecture: Architecture
    prefix: str | None = None

    @property
    def is_rebuilt(self) -> bool:
        """Always."""
        return True

    def contents(self, model: nn.Module) -> Contents:
        """The file's entries, and the tensors that the factory left on the model."""
        saved = read_contents(self.source)
        return replace(saved, tensors=super().contents(model).tensors | saved.tensors)

    def recipe(self) -> str | None:
        """A key of the weights' bytes and the model's definition."""
        files = [*weight_files(self.source), *sorted(self.source.glob("*config.json"))]
        base = None
        if (
            hugging_face.is_adapter(self.source)
            and (base := self.architecture.weights_key()) is None
        ):
            return None
        try:
            content = [file_key(file) for file in files]
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read ({error.strerror}).") from error
        return key_of(content, base, self.architecture.key(), self.prefix, self.task, self.ignore)

    def load(self, score: Callable[[nn.Module], float]) -> Loaded:
        """Build the model and fill it. Any tensor that would be left random is an error."""
        contents = read_contents(self.source)
        try:
            with random_state_kept():
                if hugging_face.is_adapter(self.source):
                    return self._load_adapter(contents)
                if self.architecture.kind == "hf" and hugging_face.is_whole_model(self.source):
                    return hugging_face.load_folder(
                        self.source, self.architecture.args, self.ignore, self.architecture.reads
                    )
                return self._load_weights(contents, score)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error

    def _load_weights(self, contents: Contents, score: Callable[[nn.Module], float]) -> Loaded:
        architecture = self.architecture

        def filled(seed: int) -> Filled:
            build = partial(architecture.build, self.task, seed)
            return load_state(build, contents, self.task, self.prefix, score, self.ignore)

        loaded = filled(0)
        require_whole_width(loaded.model, contents.tensors, loaded.ignored)
        loaded = replace(loaded, doubts=unsaved_layers(loaded.model))
        if architecture.kind != "factory" or not tensors_of(loaded.model, saved=False):
            return loaded
        again = filled(1).model
        if not (random := random_tensors(loaded.model, again)):
            return loaded
        with error_context("Running the model"):
            if score(loaded.model) != score(again):
                raise InputError(
                    f"The model draws {listing(random)} at random, and no state dict holds that. "
                    "Have the factory set it as in training, or save it with `register_buffer`."
                )
        note = f"The factory draws {listing(random)} at random; another draw scores the same."
        return replace(loaded, notes=(*loaded.notes, note))

    def _load_adapter(self, contents: Contents) -> Loaded:
        def merged(seed: int) -> nn.Module:
            base = self.architecture.build(self.task, seed, pretrained=True)
            seed_all(seed)
            return merge_adapter(
                base, self.source, contents.tensors, self.architecture.reads == TOKEN
            )

        model, note = merged(0), f"Applied the adapter to {self.architecture.name}."
        if self.architecture.reads == TOKEN and not random_start(self.source):
            return Loaded(model, (note,))  # It was published whole, so nothing in it is random.
        if random := random_tensors(model, merged(1), saved=True):
            if start := random_start(self.source):
                raise InputError(
                    f"The adapter has init_lora_weights = {start!r}, which changes the base "
                    "weights at random, so they cannot be rebuilt. Save the merged model, or "
                    "convert the adapter with "
                    "`save_pretrained(path_initial_model_for_weight_conversion=...)`."
                )
            raise InputError(
                f"Neither the base model nor the adapter holds {listing(random)}. Train with the "
                "head in `modules_to_save`, on a base model that has its pretrained weights."
            )
        return Loaded(model, (note,), adapter_doubts(model, contents.tensors))


@dataclass(frozen=True, eq=False)
class PretrainedCheckpoint(Checkpoint):
    """The published weights of its `source`, an `Architecture`; or the model as a factory builds
    it."""

    def recipe(self) -> str | None:
        """A key of the published weights and the model's definition."""
        weights = self.source.weights_key()
        return weights and key_of(weights, self.source.key(), self.task)

    def load(self, score: Callable[[nn.Module], float]) -> Loaded:
        """Build the model. A head that was not published is drawn with a fixed seed."""
        return Loaded(self.source.build(self.task, pretrained=True))


def load_weights(model: nn.Module, weights: Path | Mapping[str, Any], task: int) -> Loaded:
    """A copy of `model` filled from a file or a state dict that was saved after `task`."""
    contents = read_contents(weights) if isinstance(weights, Path) else contents_of(weights)
    return load_state(partial(copied, model), contents, task, None, score=lambda _: 0.0)
