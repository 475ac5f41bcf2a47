"""Slurm's commands, over the public API.

`sbatch` turns its options into an ordinary job of one replica for each node. Each replica runs an
agent (`running/`), the first of which runs the script. `srun` talks to those agents and not to the
server, so a restart of the server disturbs no task.

Tools call these commands in loops, so all that they import must load quickly.
"""

# Clients parse this, and choose their options by it.
VERSION = "23.02.0"
CLUSTER = "tidecell"
