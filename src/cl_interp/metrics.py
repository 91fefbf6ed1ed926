"""Metrics: what a checkpoint scores on each example. Forgetting is a fall in the mean score."""

from abc import ABC, abstractmethod

import torch
from jaxtyping import Float, Int
from torch import Tensor

Logits = Float[Tensor, "image output"]
Targets = Int[Tensor, " image"]
"""The right output for each example."""
Choices = Int[Tensor, " choice"]
"""The outputs among which the checkpoint chooses."""


def predict(logits: Logits, choices: Choices) -> Int[Tensor, " image"]:
    """The output with the largest logit among `choices`."""
    choices = choices.to(logits.device)
    return choices[logits[:, choices].argmax(1)]


def margin(logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
    """The right class's logit minus the strongest wrong one's among `choices`."""
    own = logits.gather(1, targets[:, None])[:, 0]
    if len(choices) == 1:
        return 0 * own
    others = logits[:, choices].masked_fill(choices == targets[:, None], -torch.inf)
    return own - others.max(1).values


class Metric(ABC):
    """Subclass it, and give an instance as a study's `metric`."""

    name: str
    """What the report calls the score."""
    unit: str
    """The unit of a change in it. With "points", scores are shares and show as percentages."""

    @abstractmethod
    def score(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """Each example's score; higher is better. The account decomposes the fall in its mean."""

    def margin(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """A differentiable stand-in for the score, whose fall is blamed on features."""
        return margin(logits, targets, choices)


class Accuracy(Metric):
    """1 if the largest logit is the right one, and 0 if not."""

    name, unit = "accuracy", "points"

    def score(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """1 or 0."""
        return (predict(logits, choices) == targets).float()


class LogLikelihood(Metric):
    """The log of the probability that a softmax over the choices gives the right one."""

    name, unit = "log-likelihood", "nats"

    def score(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """Minus the cross-entropy."""
        return logits.gather(1, targets[:, None])[:, 0] - logits[:, choices].logsumexp(1)


class TokenLikelihood(LogLikelihood):
    """A language model's score. It always chooses among all its outputs."""

    def score(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """Minus the cross-entropy. A few rows at a time stay in the cache."""
        parts = zip(logits.split(32), targets.split(32), strict=True)
        return torch.cat([x.log_softmax(1).gather(1, y[:, None])[:, 0] for x, y in parts])

    def margin(self, logits: Logits, targets: Targets, choices: Choices) -> Float[Tensor, " image"]:
        """The score itself."""
        return self.score(logits, targets, choices)


ACCURACY = Accuracy()
TOKEN_METRIC = "token-log-likelihood"
METRICS = {metric.name: metric for metric in (ACCURACY, LogLikelihood())} | {
    TOKEN_METRIC: TokenLikelihood()
}
"""The metrics that a study can name."""
