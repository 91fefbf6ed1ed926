"""Controls for the account and the features: planted effects, and noise with nothing in it."""
