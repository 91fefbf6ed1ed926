"""The images or vectors of each task."""
