"""What became of each feature, its part in the loss, and the causal tests of that."""
