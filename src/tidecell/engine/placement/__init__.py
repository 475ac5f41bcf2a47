"""Where some replicas could go. Nothing here evicts."""
