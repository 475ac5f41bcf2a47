"""Replicas as pods, and pods that name Tidecell as their scheduler."""
