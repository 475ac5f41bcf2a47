"""The web console. Its pages only read; every change is a call of the API from its script."""
