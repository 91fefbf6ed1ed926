"""What the NTK analysis can be told."""

from collections.abc import Sequence
from dataclasses import dataclass

from cl_interp.errors import InputError, require_one_of, require_positive

LOSSES = ("squared", "cross-entropy")
KERNELS = ("head", "network")


@dataclass(frozen=True)
class Settings:
    """The head's kernel uses every stored image and no model; the network's uses samples."""

    kernels: Sequence[str] = KERNELS
    parameters: Sequence[str] | None = None
    """Patterns, such as "*lora*", for the network's kernel. By default, the parameters that
    differ between the two checkpoints of a boundary."""
    images: int = 128
    """The network kernel's sample of each old task's test images, and of the new task's rows."""
    modes: int = 10
    """How many leading eigenspaces to find."""
    ridge: float | None = None
    """λ, for the summed loss. By default a tenth of the mean of the diagonal of `K_BB`."""
    loss: str | None = None
    """The loss that trained the run. By default "squared" if its outputs sum to 1."""

    def __post_init__(self) -> None:
        require_positive(images=self.images, modes=self.modes, ridge=self.ridge)
        if isinstance(self.kernels, str) or not self.kernels:
            raise InputError(f"`kernels` must list one or both of {KERNELS}.")
        for kernel in self.kernels:
            require_one_of("kernel", kernel, KERNELS)
        if self.loss is not None:
            require_one_of("loss", self.loss, LOSSES)
