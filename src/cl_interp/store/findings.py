"""The results of a stage or an analysis, and their form in the store."""

import io
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch

from cl_interp.store.shards import Shard


@dataclass(frozen=True)
class Findings:
    """Tidy tables, and whatever else an analysis leaves in the run's folder."""

    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    """Each is written as `tables/<analysis>_<name>.parquet`."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Keys added to `summary.json`. NaN becomes null."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Files written into the run's folder, by name."""

    def to_shard(self) -> Shard:
        """Tables become parquet bytes, so that the store needs no pickle."""
        blobs = {f"tables/{name}": table.to_parquet() for name, table in self.tables.items()}
        blobs |= {f"files/{name}": data for name, data in self.files.items()}
        tensors = {
            name: torch.frombuffer(bytearray(data + b"\0"), dtype=torch.uint8)[:-1]
            for name, data in blobs.items()
        }
        return Shard(tensors, self.summary)

    @classmethod
    def from_shard(cls, shard: Shard) -> "Findings":
        """The inverse of `to_shard`."""
        blobs: dict[str, dict[str, bytes]] = {"tables": {}, "files": {}}
        for path, data in shard.tensors.items():
            kind, name = path.split("/", 1)
            blobs[kind][name] = data.numpy().tobytes()
        tables = {name: pd.read_parquet(io.BytesIO(data)) for name, data in blobs["tables"].items()}
        return cls(tables, shard.meta, blobs["files"])
