"""Sparse dictionaries shared by several checkpoints of one network."""

from crosscoders.callbacks import log_to_tensorboard, log_to_wandb
from crosscoders.config import Config
from crosscoders.errors import ConfigError, DataError, DivergedError, FormatError
from crosscoders.evaluation import Evaluation, correlations, evaluate
from crosscoders.export import from_sae_lens, to_sae_lens
from crosscoders.model import Crosscoder
from crosscoders.pooling import pool
from crosscoders.regression import least_squares, refit
from crosscoders.training import Report, train, train_many

__all__ = [
    "Config",
    "ConfigError",
    "Crosscoder",
    "DataError",
    "DivergedError",
    "Evaluation",
    "FormatError",
    "Report",
    "correlations",
    "evaluate",
    "from_sae_lens",
    "least_squares",
    "log_to_tensorboard",
    "log_to_wandb",
    "pool",
    "refit",
    "to_sae_lens",
    "train",
    "train_many",
]
