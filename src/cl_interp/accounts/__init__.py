"""The third stage: each old task's account, and what its features have to do with it."""
