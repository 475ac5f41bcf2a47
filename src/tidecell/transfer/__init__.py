"""A job's files as a tar stream: from a node to a client, or from one node to another."""
