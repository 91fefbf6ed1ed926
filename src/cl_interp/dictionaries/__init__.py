"""One dictionary of features for each site, over all checkpoints and tasks."""
