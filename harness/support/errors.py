"""The exit statuses, and the one error that users are meant to see."""

PASSED, FAILED, WRONG_CALL, INCOMPLETE = range(4)


class HarnessError(Exception):
    """A wrong call, case file or installation. The message names the cause and the mend."""


class BrokenLibrary(HarnessError):
    """A library that is installed does not import. In a matrix, that is a fault of the release."""
