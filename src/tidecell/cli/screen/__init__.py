"""How the command line meets a terminal: help, completion, tables that fit, and watching."""
