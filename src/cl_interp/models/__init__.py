"""Reaching into a model: sites, hooks, heads and readouts."""
