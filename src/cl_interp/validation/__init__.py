"""Checking, before anything large is recorded, that the checkpoints are what the study says."""
