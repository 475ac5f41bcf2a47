"""Replicas as processes on the nodes of a Ray cluster, and placement groups for its programs."""
