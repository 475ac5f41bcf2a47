"""Sampling a machine and its replicas."""
