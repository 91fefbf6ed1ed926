"""The second stage: a crosscoder for each old task and site, and two that check it."""
