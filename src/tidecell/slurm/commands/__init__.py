"""One module for each of Slurm's commands, with a `main` that returns its exit code."""
