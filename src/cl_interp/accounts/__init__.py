"""The account: the decomposition of each old task's loss into its causes."""
