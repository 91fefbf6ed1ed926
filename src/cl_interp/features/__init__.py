"""The mathematics of features and of the account: plain functions on tensors."""
