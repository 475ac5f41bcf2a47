"""A Slurm site's history, as `sacct -P` prints it, made into a trace and a cluster."""
