"""How a study's network is built: by timm, by transformers, or by the user's factory."""

import copy
import inspect
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

from torch import nn

from cl_interp.checkpoints import hugging_face
from cl_interp.checkpoints.contents import read_json, weight_files
from cl_interp.data.examples import IMAGE
from cl_interp.data.randomness import random_state_kept, seed_all
from cl_interp.errors import InputError, suggest
from cl_interp.keys import file_key, key_of
from cl_interp.models.running import unwrapped
from cl_interp.plugins import error_context, imported, source_file

_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "peft")


@dataclass(frozen=True)
class Architecture:
    """A study file's `[model]`."""

    kind: Literal["timm", "hf", "factory"]
    name: str
    folder: Path
    """Where the study file is."""
    args: dict[str, Any] = field(default_factory=dict)
    revision: str | None = None
    """The revision of a hub model that the adapters were trained on."""
    reads: str = IMAGE
    """What one example is, which settles the head of a transformers model."""

    @classmethod
    def named(
        cls,
        folder: Path,
        first: Path,
        *,
        timm: str | None,
        hf: str | None,
        factory: str | None,
        args: dict[str, Any],
    ) -> "Architecture":
        """The one that is named, or else the one that the folder `first` describes."""
        if factory is not None:
            if factory.partition(":")[0].endswith(".py"):
                source_file(factory, folder)
            return cls("factory", factory, folder, args)
        name = timm or hf or hugging_face.model_of(first)
        if name is None:
            raise InputError(
                'Say how to build the network: under [model], give `timm = "NAME"`, `hf = "NAME"` '
                'or `factory = "file.py:function"`. `cl-interp inspect` drafts this.'
            )
        if timm is None and (local := folder / Path(name).expanduser()).is_dir():
            return cls("hf", str(local), folder, args)
        if timm is None and not name.startswith("timm/"):
            return cls("hf", name, folder, args, hugging_face.revision_of(first, name))
        name = name.removeprefix("timm/")
        return cls(
            "timm", f"hf-hub:{name}" if "/" in name and ":" not in name else name, folder, args
        )

    @property
    def channels(self) -> int | None:
        """How many channels the network takes, where that is known without building it."""
        if self.kind == "hf":
            config = read_json(hugging_face.config_file(self.name, self.revision))
            return (config | self.args).get("num_channels", 3)
        return self.args.get("in_chans", 3 if self.kind == "timm" else None)

    @cached_property
    def _versions(self) -> list[str | None]:
        return [_version(library) for library in _LIBRARIES]

    def key(self) -> str:
        """A key of the definition, made without building it."""
        definition = [self.name]
        if self.kind == "factory":
            file = source_file(self.name, self.folder).resolve()
            definition += [str(file), file_key(file)]
        elif self.kind == "hf":
            definition = [file_key(hugging_face.config_file(self.name, self.revision))]
        return key_of(self.kind, definition, self.args, self.reads, self._versions)

    def declared_kind(self, checkpoint: Path) -> str | None:
        """What one example is, as far as an adapter in `checkpoint`, or else the network, says."""
        if self.kind != "hf":
            return IMAGE if self.kind == "timm" else None
        own = hugging_face.is_adapter(checkpoint) and hugging_face.declared_kind(str(checkpoint))
        return own or hugging_face.declared_kind(self.name)

    def weights_key(self) -> str | None:
        """A key of the published weights, unless a factory fetches them."""
        if self.kind == "hf" and Path(self.name).is_dir():
            return key_of([file_key(file) for file in weight_files(Path(self.name))])
        if self.kind == "hf":
            return hugging_face.config_file(
                self.name, self.revision
            ).parent.name  # the hub's commit
        return self.name if self.kind == "timm" else None

    def build(self, task: int, seed: int = 0, pretrained: bool = False) -> nn.Module:
        """The network as it was after `task`, with the published weights if `pretrained`."""
        with random_state_kept():
            seed_all(seed)
            if self.kind == "factory":
                model = self._from_factory(task)
            elif self.kind == "hf":
                model = hugging_face.build(
                    self.name, self.args, pretrained, self.revision, self.reads
                )
            else:
                model = self._from_timm(seed, pretrained)
        return unwrapped(model).cpu()

    def _from_timm(self, seed: int, pretrained: bool) -> nn.Module:
        """Drawing the initial weights takes ten times as long as copying them."""
        import timm

        require_timm_model(self.name)
        with error_context(f"Building timm's {self.name} with `args` {self.args}"):
            if (seed, pretrained) not in self._last_built:
                self._last_built.clear()
                arguments = self.args | {"pretrained": pretrained}
                self._last_built[seed, pretrained] = timm.create_model(self.name, **arguments)
            return copy.deepcopy(self._last_built[seed, pretrained])

    @cached_property
    def _last_built(self) -> dict[tuple[int, bool], nn.Module]:
        return {}

    def _from_factory(self, task: int) -> nn.Module:
        with imported(self.name, self.folder) as factory, error_context(f"The factory {self.name}"):
            if isinstance(factory, nn.Module) or not callable(factory):
                raise InputError(f"The factory {self.name} must be a function or a class.")
            options = {"task": task} if "task" in inspect.signature(factory).parameters else {}
            model = factory(**self.args | options)
        if not isinstance(model, nn.Module):
            raise InputError(
                f"The factory {self.name} returned a {type(model).__name__}, not a torch.nn.Module."
            )
        return model


def require_timm_model(name: str) -> None:
    """Refuse a name that timm does not know."""
    import timm

    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. {suggest(name, timm.list_models())}")


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
