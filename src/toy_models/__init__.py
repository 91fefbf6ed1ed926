"""Models small enough to solve, whose true features are known."""
