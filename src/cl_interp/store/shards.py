"""Shards: checksummed safetensors files, named by the key of all that made them."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cl_interp.files import replacing
from cl_interp.keys import key_of


@dataclass(frozen=True)
class Shard:
    """Named tensors, and values that JSON can hold."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)


class Shards:
    """A folder of shards. One that is damaged counts as absent, and so is made again."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._intact: set[str] = set()

    def path(self, key: str) -> Path:
        """Where the shard with this key lies."""
        return self.root / f"{key}.safetensors"

    def __contains__(self, key: str) -> bool:
        if key not in self._intact:
            try:
                with safe_open(self.path(key), "pt") as file:
                    header = file.metadata() or {}
                    tensors = {name: file.get_tensor(name) for name in list(file.keys())}
                    if header.get("checksum") == _checksum(key, tensors, header.get("meta")):
                        self._intact.add(key)
            except (FileNotFoundError, SafetensorError):
                return False
        return key in self._intact

    def read(self, key: str, names: Sequence[str] | None = None) -> Shard:
        """A shard, or some of its tensors. They are mapped from disk until the last is dropped."""
        with safe_open(self.path(key), "pt") as file:
            wanted = [name for name in list(file.keys()) if names is None or name in names]
            tensors = {name: file.get_tensor(name) for name in wanted}
            return Shard(tensors, json.loads(file.metadata()["meta"]))

    def write(self, key: str, shard: Shard, owner: str = "") -> None:
        """Add a shard, by atomic rename. One with an `owner` outlasts runs that do not use it."""
        tensors = {name: x.detach().cpu().contiguous() for name, x in shard.tensors.items()}
        if len({x.untyped_storage().data_ptr() for x in tensors.values()}) < len(tensors):
            tensors = {name: x.clone() for name, x in tensors.items()}  # safetensors refuses ties
        meta = json.dumps(shard.meta, default=lambda value: value.tolist())
        header = {"meta": meta, "checksum": _checksum(key, tensors, meta)}
        header |= {"owner": owner} if owner else {}
        with replacing(self.path(key), durable=False) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, header))
        self._intact.add(key)

    def keep(self, shard: Shard) -> str:
        """Add a shard under the key of its own content, and return that."""
        if (key := key_of(shard)) not in self:
            self.write(key, shard)
        return key

    def cached(self, key: str, make: Callable[[], Shard], owner: str = "") -> Shard:
        """The shard with this key, made first if it is absent."""
        if key not in self:
            self.write(key, make(), owner)
        return self.read(key)

    @property
    def used(self) -> frozenset[str]:
        """The keys of the shards that have been looked up or written through this object."""
        return frozenset(self._intact)

    def drop_all_but(self, keys: Collection[str], owner: str) -> None:
        """Delete every shard that is neither among these nor that owner's. Other files stay."""
        for path in self.root.glob("*.safetensors"):
            if path.stem in keys or not re.fullmatch("[0-9a-f]{32}", path.stem):
                continue
            with suppress(FileNotFoundError, SafetensorError):
                with safe_open(path, "pt") as file:
                    header = file.metadata() or {}
                if "checksum" in header and header.get("owner") != owner:
                    path.unlink()


def _checksum(key: str, tensors: dict[str, Tensor], meta: str | None) -> str:
    return key_of(key, [(name, tensors[name]) for name in sorted(tensors)], meta)
