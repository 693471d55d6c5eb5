"""The exit statuses, and the one error that users are meant to see."""

PASSED, FAILED, WRONG_CALL, INCOMPLETE = range(4)


class HarnessError(Exception):
    """A wrong call, case file or installation. The message names the cause and the mend."""


class BrokenLibrary(HarnessError):
    """A library that is installed does not import. In a matrix, that is a fault of the release."""


class ListedError(HarnessError):
    """One whose message ends in a list, such as of commands to choose from."""

    def __init__(self, message: str, lines: list[str]) -> None:
        super().__init__("\n  ".join([message, *lines]))
        self.message, self.lines = message, lines
