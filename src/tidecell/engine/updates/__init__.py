"""Changing the document of a job that waits or runs: `checks` plans it, and `applying` does it."""
