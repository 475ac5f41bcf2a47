"""Talking to the API server, and the objects that it sends."""
