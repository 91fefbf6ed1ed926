"""Analyses that read the store beside the crosscoders."""
