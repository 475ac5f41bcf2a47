"""Datasets on Ray: one node reads the origin, and the others copy from each other."""
