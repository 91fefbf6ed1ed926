"""This package's trainer and its peers behind one interface.

The peers see the checkpoints side by side, and get this package's schedule: ten steps of warm-up
and a linear decay over the second half. Their steps are those of their own trainers.
"""

import os
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

if not torch.cuda.is_available():
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"

import sae_lens
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from schedulefree import ScheduleFreeWrapper
from sparsify import SparseCoder, SparseCoderConfig
from sparsify.sign_sgd import SignSGD

from crosscoders import Config
from crosscoders.fit import Fit
from crosscoders.schedule import WARM_UP, RateSchedule


@dataclass(frozen=True)
class Size:
    """A dictionary and its batch."""

    latents: int
    k: int
    batch: int
    kind: str = "topk"
    precision: str | None = None
    """Of this package's products. Each peer's name says its own."""


class Ours:
    """The loop that `crosscoders.train` runs, with the default settings."""

    def __init__(self, x: Tensor, size: Size, steps: int, rate: float | None = None) -> None:
        config = Config(
            latents=size.latents,
            k=size.k,
            batch_size=size.batch,
            steps=steps,
            kind=size.kind,
            precision=size.precision,
        )
        self.fit = Fit(x, config)

    def advance(self, steps: int) -> None:
        self.fit.advance(steps)

    def finish(self) -> None:
        self.coder = self.fit.result()

    def reconstruct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.coder.encode(x)
        return self.coder.decode(latents).flatten(1), latents


class Peer:
    """Draws shuffled batches for a subclass's `step`."""

    def __init__(self, x: Tensor, size: Size, steps: int) -> None:
        torch.manual_seed(0)
        self.x = x.flatten(1)
        epochs = [torch.randperm(len(x)) for _ in range(steps * size.batch // len(x) + 1)]
        self.indices = iter(torch.cat(epochs).to(x.device).split(size.batch))

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self.step(self.x.index_select(0, next(self.indices)))

    def step(self, batch: Tensor) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Nothing is left to do after the last step."""


class SaeLens(Peer):
    """sae-lens's SAE of the same kind, under its `SAETrainer`."""

    def __init__(self, x: Tensor, size: Size, steps: int, rate: float, bf16: bool) -> None:
        super().__init__(x, size, steps)
        device = str(x.device)
        shape = {"d_in": self.x.shape[1], "d_sae": size.latents, "device": device}
        widths = [size.latents // 16, size.latents // 4, size.latents]
        config = {
            "topk": partial(sae_lens.TopKTrainingSAEConfig, k=size.k),
            "jumprelu": sae_lens.JumpReLUTrainingSAEConfig,
            "matryoshka": partial(
                sae_lens.MatryoshkaBatchTopKTrainingSAEConfig, k=size.k, matryoshka_widths=widths
            ),
        }[size.kind](**shape)
        self.sae = sae_lens.TrainingSAE.from_dict(config.to_dict())
        settings = SAETrainerConfig(
            total_training_samples=steps * size.batch,
            train_batch_size_samples=size.batch,
            lr=rate,
            lr_end=rate,
            lr_warm_up_steps=WARM_UP,
            lr_decay_steps=steps // 2,
            device=device,
            autocast=bf16,
        )
        self.trainer = SAETrainer(settings, self.sae, iter(()))

    def step(self, batch: Tensor) -> None:
        self.trainer.step(batch)
        self.trainer.n_training_steps += 1

    def reconstruct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.sae.encode(x.flatten(1))
        return self.sae.decode(latents), latents


class Sparsify(Peer):
    """sparsify's `SparseCoder`. Its trainer needs a language model, so the step is here."""

    def __init__(
        self, x: Tensor, size: Size, steps: int, rate: float, bf16: bool, signum: bool = False
    ) -> None:
        super().__init__(x, size, steps)
        config = SparseCoderConfig(num_latents=size.latents, k=size.k)
        self.sae = SparseCoder(self.x.shape[1], config, x.device)
        self.sae.b_dec.data = self.x[: size.batch].mean(0)
        self.autocast = partial(torch.autocast, "cpu", enabled=bf16)  # On a GPU it is always on.
        self.rate, self.schedule, self.signum = rate, RateSchedule(steps, open=False), signum
        if signum:
            self.optimizer = ScheduleFreeWrapper(
                SignSGD(self.sae.parameters(), rate), momentum=0.95
            )
            self.optimizer.train()
        else:
            self.optimizer = torch.optim.Adam(self.sae.parameters(), rate)

    def step(self, batch: Tensor) -> None:
        if not self.signum:
            self.optimizer.param_groups[0]["lr"] = self.rate * self.schedule.lr_scale
            self.schedule.step += 1
        self.sae.set_decoder_norm_to_unit_norm()
        with self.autocast():
            loss = self.sae(batch).fvu
        loss.backward()
        self.sae.remove_gradient_parallel_to_decoder_directions()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def finish(self) -> None:
        if self.signum:
            self.optimizer.eval()

    def reconstruct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices, pre = self.sae.encode(x.flatten(1))
        return self.sae.decode(values, indices), torch.zeros_like(pre).scatter_(1, indices, values)


PEERS = {
    "sae-lens-fp32": partial(SaeLens, bf16=False),
    "sae-lens-bf16": partial(SaeLens, bf16=True),
    "sparsify-fp32": partial(Sparsify, bf16=False),
    "sparsify-bf16": partial(Sparsify, bf16=True),
    "sparsify-signum": partial(Sparsify, bf16=True, signum=True),
}
if torch.cuda.is_available():
    del PEERS["sparsify-fp32"]
