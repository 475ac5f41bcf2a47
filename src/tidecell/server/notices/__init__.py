"""Telling channels what has become of jobs."""
