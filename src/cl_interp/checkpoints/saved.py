"""A checkpoint on disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from cl_interp.checkpoints import hugging_face
from cl_interp.checkpoints.adapters import merge_adapter
from cl_interp.checkpoints.architecture import Architecture
from cl_interp.checkpoints.checkpoint import Checkpoint, Loaded
from cl_interp.checkpoints.contents import Contents, read_contents, weight_files
from cl_interp.checkpoints.fitting import fit
from cl_interp.checkpoints.misfits import random_tensors, require_one_width, tensors_of
from cl_interp.checkpoints.names import listing
from cl_interp.data.randomness import random_state_kept, seed_all
from cl_interp.errors import InputError
from cl_interp.keys import file_key, key_of


@dataclass
class SavedCheckpoint(Checkpoint):
    """A file of weights, or a Hugging Face or PEFT folder."""

    path: Path
    name: str
    task: int
    """The task after which it was saved; -1 before the first."""
    architecture: Architecture
    prefix: str | None = None
    series: tuple[Path, ...] = ()
    """The study's checkpoints, which must all be of one width."""

    def recipe(self) -> str | None:
        """A key of the weights' bytes and the model's definition."""
        files = [*weight_files(self.path), *sorted(self.path.glob("*config.json"))]
        base = None
        if hugging_face.is_adapter(self.path) and (base := self._base_key()) is None:
            return None
        try:
            content = [file_key(file) for file in files]
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read ({error.strerror}).") from error
        return key_of(content, base, self.architecture.key(), self.prefix, self.task)

    def _base_key(self) -> str | None:
        """A key of the weights under an adapter, unless a factory fetches them."""
        kind, name = self.architecture.kind, self.architecture.name
        if kind == "hf" and Path(name).is_dir():
            return key_of([file_key(file) for file in weight_files(Path(name))])
        if kind == "hf":
            return hugging_face.config_file(name).parent.name  # the hub's commit
        return name if kind == "timm" else None

    def load(self, score: Callable[[nn.Module], float]) -> Loaded:
        """Build the model and fill it. Any tensor that would be left random is an error."""
        contents = read_contents(self.path)
        try:
            with random_state_kept():
                if hugging_face.is_adapter(self.path):
                    return self._load_adapter(contents)
                return self._load_weights(contents, score)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error

    def _load_weights(self, contents: Contents, score: Callable[[nn.Module], float]) -> Loaded:
        self._compare_widths(contents, heads_only=True)
        try:
            loaded = self._fit(contents, score, seed=0)
        except InputError:
            self._compare_widths(contents, heads_only=False)
            raise
        if self.architecture.kind != "factory" or not tensors_of(loaded.model, saved=False):
            return loaded
        again = self._fit(contents, score, seed=1).model
        if not (random := random_tensors(loaded.model, again)):
            return loaded
        if score(loaded.model) != score(again):
            raise InputError(
                f"The model draws {listing(random)} at random, and no state dict holds that. "
                "Have the factory set it as it was in training, or save it with `register_buffer`."
            )
        note = f"The factory draws {listing(random)} at random; another draw scores the same."
        return Loaded(loaded.model, (*loaded.notes, note))

    def _fit(self, contents: Contents, score: Callable[[nn.Module], float], seed: int) -> Loaded:
        architecture = self.architecture
        if architecture.kind == "hf" and hugging_face.is_whole_model(self.path):
            architecture = replace(architecture, name=str(self.path))
        built = [architecture.build(self.task, seed)]
        if names := hugging_face.current_names(built[0]):
            tensors = {hugging_face.renamed(n, names): x for n, x in contents.tensors.items()}
            contents = replace(contents, tensors=tensors)

        def build() -> nn.Module:
            return built.pop() if built else architecture.build(self.task, seed)

        return fit(build, contents, self.task, self.prefix, score)

    def _compare_widths(self, contents: Contents, heads_only: bool) -> None:
        if self.task >= 0 and len(self.series) > 1:
            other = self.series[self.task - 1]
            require_one_width(
                contents.tensors, read_contents(other).tensors, other.name, heads_only
            )

    def _load_adapter(self, contents: Contents) -> Loaded:
        def merged(seed: int) -> nn.Module:
            base = self.architecture.build(self.task, seed, pretrained=True)
            seed_all(seed)
            return merge_adapter(base, self.path, contents.tensors)

        model = merged(0)
        if random := random_tensors(model, merged(1), saved=True):
            raise InputError(
                f"Neither the base model nor the adapter holds {listing(random)}. Train with the "
                "head in `modules_to_save`, on a base model that has its pretrained weights."
            )
        return Loaded(model, (f"Merged the adapter into {self.architecture.name}.",))
