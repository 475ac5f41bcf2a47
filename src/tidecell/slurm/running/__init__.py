"""Inside an allocation: the agent on each node, and the steps that `srun` starts through them."""
