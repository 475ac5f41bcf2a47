"""Where a pod may go and who may be evicted, worked out for the core as kube-scheduler would."""
