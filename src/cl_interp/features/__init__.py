"""Features, their geometry, and the account of lost accuracy."""
