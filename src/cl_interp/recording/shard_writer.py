"""Running the checkpoints on chunks of inputs, and writing a shard of each output."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from cl_interp.data.examples import Batch, Examples
from cl_interp.devices import Team
from cl_interp.errors import InputError
from cl_interp.keys import key_of
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.loading.predictor import Predictor
from cl_interp.memory import is_out_of_memory
from cl_interp.models.model import require_finite
from cl_interp.progress import progress
from cl_interp.store import positions
from cl_interp.store.manifest import FORMAT, LOGITS, ROWS, entry
from cl_interp.store.shards import Shard, Shards
from cl_interp.study.layout import SPLITS, Split
from cl_interp.validation.dry_run import DryRun

THUMBNAIL = 64
_CHUNK_BYTES = 2**28
_CHUNK_ROWS = 2048


@dataclass
class Chunk:
    """Consecutive rows of one split, which are decoded together and share their shards."""

    task: int
    split: Split
    rows: range
    key: str | None
    """Unknown, for a torch `Dataset`, until the rows have been read."""


class ShardWriter:
    """Makes the shards that are absent or damaged, and no others."""

    def __init__(self, loaded: LoadedStudy, dry_runs: Mapping[int, DryRun], shards: Shards) -> None:
        self.loaded, self.dry_runs, self.shards = loaded, dry_runs, shards
        self.study, self.sites = loaded.study, dry_runs[0].sites
        self.stored = {
            name: positions.stored_count(name, site, self.study.tokens)
            for name, site in self.sites.items()
        }
        size = max(min(_CHUNK_BYTES // loaded.example_inputs[0].nbytes, _CHUNK_ROWS), 1)
        self.chunks = []
        for split, task in product(SPLITS, self.study.layout.tasks):
            examples = self.study.examples(task, split)
            for start in range(0, len(examples), size):
                rows = range(len(examples))[start : start + size]
                self.chunks.append(Chunk(task, split, rows, examples.key(rows)))

    def keys(self, chunk: Chunk) -> dict[tuple[str, int | None], str]:
        """The key of each shard of a chunk, by what it holds and the checkpoint that made it."""
        ids = self._examples(chunk).ids[chunk.rows.start : chunk.rows.stop]
        keys: dict = {(ROWS, None): key_of(FORMAT, chunk.key, chunk.split, ids)}
        for index, dry_run in self.dry_runs.items():
            info = dry_run.info
            model = (info.key, min(chunk.task, info.task or 0)) if info.told_task else info.key
            for what in (LOGITS, *self.sites):
                several = what != LOGITS and self.sites[what].positions > 1
                choice = (self.study.tokens, self.study.seed, self.sites[what]) if several else None
                keys[what, index] = key_of(FORMAT, chunk.key, model, what, choice)
        return keys

    def entries(self) -> dict[str, list[str]]:
        """The manifest's list of shards, for the splits recorded so far."""
        entries: dict[str, list[str]] = {}
        for chunk in (chunk for chunk in self.chunks if chunk.key):
            for (what, index), key in self.keys(chunk).items():
                entries.setdefault(entry(chunk.task, chunk.split, what, index), []).append(key)
        return entries

    def require_room(self) -> None:
        """Refuse now if the disk cannot take what is still to be stored."""
        floats = {what: self.stored[what] * site.width for what, site in self.sites.items()}
        outputs = max(dry_run.logits.shape[1] for dry_run in self.dry_runs.values())
        floats[LOGITS] = 0 if self.study.layout.vocabulary else outputs
        pixels = min(self.loaded.example_inputs[0].numel(), 3 * THUMBNAIL**2)

        def row_bytes(what: str, split: Split) -> int:
            if what != ROWS:
                return 4 * floats[what]
            return 16 + pixels if split == "test" else 16

        needed = 0
        for chunk in self.chunks:
            for (what, _), key in self.keys(chunk).items():
                if not self.shards.path(key).exists():
                    needed += row_bytes(what, chunk.split) * len(chunk.rows)
        if any(chunk.key is None for chunk in self.chunks):  # what is there may well be these
            needed -= sum(path.stat().st_size for path in self.shards.root.iterdir())
        if needed > (free := shutil.disk_usage(self.shards.root).free):
            raise InputError(
                f"The store needs {needed / 1e9:.3g} GB more, but the disk of {self.shards.root} "
                f"has {free / 1e9:.3g} GB free. Choose another folder, or store less: fewer "
                "`sites`, fewer `tokens`, or a cap with `samples_per_task`."
            )

    def record(self, split: Split, team: Team) -> None:
        """Complete one split of every task. The checkpoints that stay in memory share one pass over
        the inputs. Each of the others gets a pass of its own, so that it is loaded once."""
        chunks = [chunk for chunk in self.chunks if chunk.split == split]
        staying = list(self.dry_runs)

        def one_pass(checkpoints: list[int], held: Predictor | None = None) -> None:
            mine = [x for x in team.share(chunks) if not x.key or self._absent(x, checkpoints)]
            total, unit = sum(len(chunk.rows) for chunk in mine), f"{self.study.kind}s"
            with progress(None, f"Recording the {split} splits", unit, total) as bar:
                for chunk, batch in self._decoded(mine):
                    chunk.key = chunk.key or key_of(batch)
                    for index in self._record(chunk, batch, checkpoints):
                        if not (held or self.loaded.keeps(index)):
                            checkpoints.remove(index)
                    bar.update(len(chunk.rows))

        one_pass(staying)
        for index in (x for x in self.dry_runs if x not in staying):
            if any(self._absent(chunk, [index]) for chunk in team.share(chunks)):
                one_pass([index], self.loaded.predictor(index))
        keys = team.gather([chunk.key for chunk in team.share(chunks)])
        for chunk, key in zip(chunks, keys, strict=True):
            chunk.key = key

    def _examples(self, chunk: Chunk) -> Examples:
        return self.study.examples(chunk.task, chunk.split)

    def _absent(self, chunk: Chunk, checkpoints: list[int]) -> dict[tuple[str, int | None], str]:
        keys = (x for x in self.keys(chunk).items() if x[0][1] in (None, *checkpoints))
        return {name: key for name, key in keys if key not in self.shards}

    def _decoded(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, Batch]]:
        """Each chunk's inputs. Beside a GPU, the next is decoded while this one runs."""

        def read(chunk: Chunk) -> tuple[Chunk, Batch]:
            return chunk, self.loaded.read(chunk.task, chunk.split, chunk.rows)

        # A torch `Dataset` may use the global random state, so it stays on this thread.
        if self.loaded.device.type == "cpu" or not chunks or not all(c.key for c in chunks):
            yield from map(read, chunks)
            return
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(read, chunks[0])
            for chunk in chunks[1:]:
                ready, coming = coming.result(), pool.submit(read, chunk)
                yield ready
            yield coming.result()

    def _record(self, chunk: Chunk, batch: Batch, checkpoints: list[int]) -> list[int]:
        """Returns the checkpoints that had to run."""
        absent, ran = self._absent(chunk, checkpoints), []
        if key := absent.get((ROWS, None)):
            self.shards.write(key, self._rows(chunk, batch))
        inputs = batch.inputs.to(self.loaded.device)
        for index in checkpoints:
            # Equal checkpoints share their shards, so look again.
            wanted = {w: k for (w, i), k in absent.items() if i == index and k not in self.shards}
            if wanted:
                with self.loaded.error_context(index):
                    made = self._run_in_memory(
                        index, chunk, inputs, [w for w in wanted if w != LOGITS]
                    )
                for what, key in wanted.items():
                    self.shards.write(key, made[what])
                ran.append(index)
        return ran

    def _rows(self, chunk: Chunk, batch: Batch) -> Shard:
        examples = self._examples(chunk)
        tensors = {"ids": examples.ids[chunk.rows.start : chunk.rows.stop], "labels": batch.labels}
        images = examples.pictures(chunk.rows, batch.inputs) if chunk.split == "test" else None
        if images is not None:
            if (shrink := THUMBNAIL / max(images.shape[2:])) < 1:
                size = [max(round(side * shrink), 1) for side in images.shape[2:]]
                images = torch.nn.functional.interpolate(images, size, mode="area")
            tensors["thumbnails"] = (images * 255).round().clamp(0, 255).byte()
        if examples.groups is not None:
            tensors["groups"] = examples.groups[chunk.rows.start : chunk.rows.stop]
        texts = examples.texts(chunk.rows) if chunk.split == "test" else None
        return Shard(tensors, {"texts": texts} if texts else {})

    def _run_in_memory(
        self, index: int, chunk: Chunk, inputs: Tensor, sites: list[str]
    ) -> dict[str, Shard]:
        """`_run`, with the model's batches halved for as long as they do not fit."""
        model = self.loaded.model(index, chunk.task)
        while True:
            try:
                return self._run(index, chunk, inputs, sites)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or model.batch_size == 1:
                    raise
            model.batch_size = max(min(model.batch_size, len(inputs)) // 2, 1)

    @torch.no_grad()
    def _run(self, index: int, chunk: Chunk, inputs: Tensor, sites: list[str]) -> dict[str, Shard]:
        model, pooled = self.loaded.model(index, chunk.task), self.study.tokens == "pooled"
        seed = int(key_of(self.study.seed, chunk.key)[:15], 16)
        chosen = {
            s: positions.choose(len(inputs), self.stored[s], self.sites[s], seed) for s in sites
        }
        parts: dict[str, list[Tensor]] = {what: [] for what in (LOGITS, *sites)}
        sums: dict[str, Tensor] = {}
        for rows in (
            slice(i, i + model.batch_size) for i in range(0, len(inputs), model.batch_size)
        ):
            logits, cache = model.run(inputs[rows].to(memory_format=model.fastest_format), sites)
            parts[LOGITS].append(logits)
            for site, h in cache.items():
                sums[site] = h.sum(0).double() + sums.get(site, 0)
                if self.stored[site] < h.shape[1]:
                    h = (
                        h.mean(1, keepdim=True)
                        if pooled
                        else positions.gather(h, chosen[site][rows])
                    )
                parts[site].append(h)
        logits = torch.cat(parts[LOGITS]).float()
        made = {LOGITS: Shard({"values": logits})}
        for site in sites:
            require_finite(sums[site], f"the site {site!r}")
            tensors = {"values": torch.cat(parts[site]).float(), "sum": sums[site]}
            made[site] = Shard(tensors if pooled else tensors | {"positions": chosen[site].int()})
        require_finite(logits.clamp_min(0), "its logits")
        return made
