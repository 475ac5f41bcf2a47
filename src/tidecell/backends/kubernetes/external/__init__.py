"""Pods that something else made and Tidecell only schedules. The code calls them *guests*."""
