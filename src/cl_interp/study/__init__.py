"""What a run is about: tasks, checkpoints and settings, from Python or from a study file."""
