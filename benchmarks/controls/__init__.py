"""Controls for the account and the features: planted effects to find, and noise to find nothing in."""
