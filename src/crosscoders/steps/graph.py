"""Replaying a step as a CUDA graph: one launch in place of fifty."""

from collections.abc import Callable

import torch
from torch import Tensor


class Graphed:
    """Calls `step(batch, pace)` once directly, which compiles and warms it, and then as a graph.

    It must be called on one stream, not the default one, with batches of one shape.
    """

    def __init__(self, step: Callable[[Tensor, Tensor], None], device: torch.device) -> None:
        self.step = step
        self.pace = torch.zeros((), device=device)
        self.batch: Tensor | None = None
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, batch: Tensor, pace: float) -> None:
        """Take one step."""
        self.pace.fill_(pace)
        if self.batch is not None:
            self.batch.copy_(batch)
            self.graph.replay()
            return
        self.batch = batch.clone()
        self.step(self.batch, self.pace)
        # "thread_local" lets the prefetching thread pin memory meanwhile.
        self.graph.capture_begin(capture_error_mode="thread_local")
        try:
            self.step(self.batch, self.pace)
        finally:
            self.graph.capture_end()
