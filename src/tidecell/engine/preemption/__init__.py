"""Who may be stopped, and the fewest victims that make room."""
