"""Sparse dictionaries shared by several checkpoints of one network."""

from crosscoders.config import Config
from crosscoders.errors import ConfigError, DataError, DivergedError, FormatError
from crosscoders.evaluation import Evaluation, evaluate
from crosscoders.model import Crosscoder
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
    "evaluate",
    "least_squares",
    "refit",
    "train",
    "train_many",
]
