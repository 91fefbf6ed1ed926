"""A small continual trainer: one loop, and a class for each method."""

from cl_interp.training.augmentation import flip
from cl_interp.training.distillation import FeatureDistillation, HoldFeatures, LwF
from cl_interp.training.loop import Schedule, train, train_stream
from cl_interp.training.method import Learner, Method
from cl_interp.training.mixing import GMixup, Mixup
from cl_interp.training.penalties import EWC, L2, L2Init, Ridge
from cl_interp.training.plasticity import ContinualBackprop, FTLEPenalty
from cl_interp.training.replay import DarkReplay, Replay, Spectral

__all__ = [
    "EWC",
    "L2",
    "ContinualBackprop",
    "DarkReplay",
    "FTLEPenalty",
    "FeatureDistillation",
    "GMixup",
    "HoldFeatures",
    "L2Init",
    "Learner",
    "LwF",
    "Method",
    "Mixup",
    "Replay",
    "Ridge",
    "Schedule",
    "Spectral",
    "flip",
    "train",
    "train_stream",
]
