"""The store: recorded activations, cached results, and the views through which they are read."""
