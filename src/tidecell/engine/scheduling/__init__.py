"""The cycle that decides who starts next."""
