"""From saved weights or live modules to models."""
