"""The activation store: writing it, and reading it back."""
