"""Running the checkpoints on chunks of inputs, and writing a shard of each output."""

import os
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
from cl_interp.models.running import FULL
from cl_interp.progress import progress
from cl_interp.recording.forward import Collected, run_together
from cl_interp.recording.trunk import shared_site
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

    def __init__(
        self, loaded: LoadedStudy, dry_runs: Mapping[int, DryRun], shards: Shards, precision: str
    ) -> None:
        self.precision = precision
        self._shared_sites: dict[tuple, str | None] = {}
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
            model_in = model if self.precision == FULL else (model, self.precision)
            for what in (LOGITS, *self.sites):
                several = what != LOGITS and self.sites[what].positions > 1
                choice = (self.study.tokens, self.study.seed, self.sites[what]) if several else None
                keys[what, index] = key_of(FORMAT, chunk.key, model_in, what, choice)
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
                return (4 if what == LOGITS or self.precision == FULL else 2) * floats[what]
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
        """Each chunk's inputs. Given a GPU or a spare core, the next is decoded while this one
        runs."""

        def read(chunk: Chunk) -> tuple[Chunk, Batch]:
            return chunk, self.loaded.read(chunk.task, chunk.split, chunk.rows)

        is_busy = self.loaded.device.type == "cpu" and torch.get_num_threads() >= (
            os.cpu_count() or 1
        )
        # A torch `Dataset` may use the global random state, so it stays on this thread.
        if is_busy or not chunks or not all(c.key for c in chunks):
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
        absent = self._absent(chunk, checkpoints)
        if key := absent.pop((ROWS, None), None):
            self.shards.write(key, self._rows(chunk, batch))
        # Equal checkpoints share their shards, so one of them runs.
        wanted = {key: name for name, key in reversed(absent.items())}
        ran = [index for index in checkpoints if any(index == i for _, i in wanted.values())]
        inputs, waiting = batch.inputs.to(self.loaded.device), ran.copy()
        while waiting:
            leader = waiting.pop()
            starts = self._followers(leader, waiting, chunk.task)
            waiting = [index for index in waiting if index not in starts]
            for index, made in self._run(leader, starts, chunk, inputs).items():
                with self.loaded.error_context(index):
                    shards = made.shards(self.precision)
                for key, (what, _) in (x for x in wanted.items() if x[1][1] == index):
                    self.shards.write(key, shards[what])
        return ran

    def _followers(self, leader: int, others: list[int], task: int) -> dict[int, str]:
        """The checkpoints in memory that can go on from one of the leader's sites, with that
        site."""
        found = {}
        for other in others:
            told = any(self.dry_runs[x].info.told_task for x in (leader, other))
            if (pair := (leader, other, task if told else None)) not in self._shared_sites:
                if not (self.loaded.keeps(leader) and self.loaded.keeps(other)):
                    continue
                self._shared_sites[pair] = shared_site(
                    *(self.loaded.model(x, task) for x in pair[:2])
                )
            if site := self._shared_sites[pair]:
                found[other] = site
        return found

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

    def _run(
        self, leader: int, starts: dict[int, str], chunk: Chunk, inputs: Tensor
    ) -> dict[int, Collected]:
        """Run a checkpoint and its followers. Batches are halved for as long as they do not fit."""
        models = {index: self.loaded.model(index, chunk.task) for index in (leader, *starts)}
        seed, model = int(key_of(self.study.seed, chunk.key)[:15], 16), models[leader]
        chosen = {
            name: positions.choose(len(inputs), self.stored[name], site, seed)
            for name, site in self.sites.items()
        }
        while True:
            made = {index: Collected(chosen, self.study.tokens == "pooled") for index in models}
            try:
                with self.loaded.error_context(leader):
                    run_together(models, starts, inputs, made, self.precision)
                return made
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or model.batch_size == 1:
                    raise
            model.batch_size = max(min(model.batch_size, len(inputs)) // 2, 1)
