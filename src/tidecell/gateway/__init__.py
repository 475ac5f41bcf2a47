"""The gateway. It is a process of its own, so it serves while the server is down."""
