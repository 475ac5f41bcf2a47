"""Turning users' files into data, with the file and line of every fault."""
