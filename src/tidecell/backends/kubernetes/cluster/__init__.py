"""The cluster as last seen: its nodes, and what the pods on them use."""
