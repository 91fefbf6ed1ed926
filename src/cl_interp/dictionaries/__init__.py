"""The second stage: one dictionary for each site, over all checkpoints and tasks."""
