"""The second stage: two independent crosscoders for each old task and site."""
