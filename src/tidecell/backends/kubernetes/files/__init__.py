"""Checkpoints and caches on nodes and on shared claims."""
