"""A Ray cluster that Tidecell starts itself: its head, and the machines that join it."""
