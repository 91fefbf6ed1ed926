"""The third stage: what became of each old task, feature by feature."""
