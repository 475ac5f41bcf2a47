"""Errors that are not the user's to fix."""


class ServerError(Exception):
    """The server could not be reached, did not accept the token, or could not do its work."""


class AwayError(ServerError):
    """It may be back soon."""
