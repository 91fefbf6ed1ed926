"""The learning rate over a run, and when to end it."""

from dataclasses import dataclass, field

WARM_UP = 10
CHECK_EVERY = 50
PLATEAU = 0.01
"""The error has stopped falling if the last third of the steps took less than this share off it."""


@dataclass
class RateSchedule:
    """A short warm-up, a constant rate, and a linear decay to zero over the second half."""

    end: int
    """The number of steps. If `open`, a plateau brings it forward."""

    open: bool
    earliest: int = 200
    """The first step at which a plateau counts."""

    step: int = 0
    errors: list[float] = field(default_factory=list)
    """The held-out error at each check while the end was open."""

    @property
    def lr_scale(self) -> float:
        """The next step's learning rate, as a share of the peak."""
        return min(1.0, (self.step + 1) / WARM_UP, 2 * (1 - self.step / self.end))

    @property
    def steps_to_check(self) -> int:
        """Steps until the next check or the end."""
        return min(CHECK_EVERY - self.step % CHECK_EVERY, self.end - self.step)

    def observe(self, error: float) -> None:
        """Note the error at a check, and start the decay if it has stopped falling."""
        self.errors.append(error)
        split = max(1, 2 * len(self.errors) // 3)
        earlier, lately = self.errors[:split], self.errors[split:]
        flat = self.step >= self.earliest and min(lately) >= (1 - PLATEAU) * min(earlier)
        if flat or 2 * self.step >= self.end:
            self.end, self.open = min(self.end, 2 * self.step), False
