"""How the store fails."""


class StoreError(Exception):
    """The database could not be read or written."""

    def __init__(self, message: str, may_have_stored: bool = False) -> None:
        super().__init__(message)
        self.may_have_stored = may_have_stored  # The connection broke just as it committed.


class DeposedError(StoreError):
    """Another server has taken the lead."""

    def __init__(self, what: str = "the database") -> None:
        super().__init__(f"another server has taken over {what}")


class DamagedError(StoreError):
    """Trying again cannot help."""

    def __init__(self, fault: str) -> None:
        super().__init__(
            f"the database is damaged ({fault}); `tidecell restore` puts a backup back"
        )
        self.fault = fault
