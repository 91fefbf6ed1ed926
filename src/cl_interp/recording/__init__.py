"""Running every checkpoint on every task, and storing what it computes."""
