"""How well single features detect the fine classes, and the baselines for that."""

import warnings
from collections.abc import Callable

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import cl_interp
from benchmarks.controls.recording import Recording, Split

Detectors = Callable[[Split], Tensor]
"""The values, (image, detector), of some detectors on a split."""


def best_f1(detectors: Detectors, train: Split, test: Split) -> dict[int, float]:
    """For each fine class, the test F1 of the detector and threshold that are best on `train`."""
    values, order = detectors(train).T.contiguous().sort(descending=True)
    can_cut = torch.nn.functional.pad(values[:, :-1] > values[:, 1:], (0, 1), value=True)
    tested, ranked, scores = detectors(test), train.fine[order], {}
    for label in train.fine.unique().tolist():
        hits = (ranked == label).cumsum(1)
        f1 = 2 * hits / (torch.arange(1, hits.shape[1] + 1) + hits[:, -1:]) * can_cut
        detector, cut = divmod(int(f1.argmax()), hits.shape[1])
        found, wanted = tested[:, detector] >= values[detector, cut], test.fine == label
        scores[label] = float(2 * (found & wanted).sum() / (found.sum() + wanted.sum()))
    return scores


def mean_f1(detectors: Detectors, recording: Recording, task: int) -> float:
    """The mean over one task's fine classes, among that task's images."""
    scores = best_f1(
        detectors, *(recording.of_task(x, task) for x in (recording.train, recording.test))
    )
    return sum(scores.values()) / len(scores)


def features(result: cl_interp.Result, chosen: list[int] | slice = slice(None)) -> Detectors:
    """A run's features."""
    dictionary = result.dictionary(0)
    return lambda split: dictionary.encode(dict(enumerate(split.features[:, :, None].unbind(1))))[
        :, 0, chosen
    ]


def neurons(checkpoint: int) -> Detectors:
    """A checkpoint's single units, with either sign."""
    return lambda split: torch.cat(
        [split.features[:, checkpoint], -split.features[:, checkpoint]], 1
    )


def supervised_probe(recording: Recording, task: int) -> Detectors:
    """The probabilities of a logistic regression that is told the fine classes."""
    train = recording.of_task(recording.train, task)
    spread = train.features[:, task].std()
    with warnings.catch_warnings(action="ignore"):
        probe = LogisticRegression(C=0.01, max_iter=300).fit(
            train.features[:, task] / spread, train.fine
        )
    return lambda split: torch.from_numpy(probe.predict_proba(split.features[:, task] / spread))


def sae_lens_topk(recording: Recording, latents: int, k: int, steps: int = 1500) -> Detectors:
    """sae-lens's TopK autoencoder and trainer, on the checkpoints' features side by side."""
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import LoggingConfig, SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    real = recording.train.features
    mean, spread = real.mean(0), real.var(0).mean(1, keepdim=True).sqrt()

    def scaled(split: Split) -> Tensor:
        return ((split.features - mean) / spread).flatten(1)

    torch.manual_seed(0)
    rows = scaled(recording.train)
    sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=rows.shape[1], d_sae=latents, k=k))
    config = SAETrainerConfig(
        total_training_samples=256 * steps,
        train_batch_size_samples=256,
        lr=2e-3,
        lr_end=0.0,
        lr_decay_steps=steps // 3,
        dead_feature_window=100,
        logger=LoggingConfig(log_to_wandb=False),
    )
    batches = iter(lambda: rows[torch.randint(len(rows), (256,))], None)
    with torch.enable_grad():
        SAETrainer(config, sae, batches).fit()
    return lambda split: sae.encode(scaled(split)).detach()
