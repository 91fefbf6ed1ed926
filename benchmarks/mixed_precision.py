"""Mixed precision for training the benchmarks' networks on a CPU."""

import torch

from crosscoders.steps import fastest_dtype


def autocast() -> torch.autocast:
    """bfloat16, if the processor has it."""
    return torch.autocast("cpu", enabled=fastest_dtype(torch.device("cpu")) == torch.bfloat16)
