"""Replaying a step as a CUDA graph: one launch in place of fifty."""

from collections.abc import Callable

import torch
from torch import Tensor


class Graphed:
    """Calls `step(batch, lr_scale)` once directly, which compiles and warms it, and then as a
    graph.

    It must be called on one stream, not the default one, with batches of one shape.
    """

    def __init__(self, step: Callable[[Tensor, Tensor], None], device: torch.device) -> None:
        self.step = step
        self.lr_scale = torch.zeros((), device=device)
        self.batch: Tensor | None = None
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, batch: Tensor, lr_scale: float) -> None:
        """Take one step."""
        self.lr_scale.fill_(lr_scale)
        if self.batch is not None:
            self.batch.copy_(batch)
            self.graph.replay()
            return
        self.batch = batch.clone()
        self.step(self.batch, self.lr_scale)
        # "thread_local" lets the prefetching thread pin memory meanwhile.
        self.graph.capture_begin(capture_error_mode="thread_local")
        try:
            self.step(self.batch, self.lr_scale)
        finally:
            self.graph.capture_end()
