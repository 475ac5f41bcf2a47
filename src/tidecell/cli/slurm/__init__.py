"""The commands that bring a site over from Slurm."""
