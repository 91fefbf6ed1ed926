"""A small continual trainer: one loop, and a class for each method."""

from cl_interp.training.loop import Learner, Method, Schedule, train
from cl_interp.training.replay import Replay

__all__ = ["Learner", "Method", "Replay", "Schedule", "train"]
