"""What happens to a workload and its replicas, from submission to exit."""
