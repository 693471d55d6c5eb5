"""The exit statuses, and the one error that users are meant to see."""

from harness.support.messages import Phrase

PASSED, FAILED, USAGE_ERROR, INCOMPLETE = range(4)


class HarnessError(Exception):
    """A usage error, or a wrong case file or installation. The message names the cause and the fix."""

    @property
    def phrase(self) -> Phrase:
        phrase: Phrase = self.args[0]
        return phrase


class BrokenLibrary(HarnessError):
    """A library that is installed does not import. In a matrix, that is a fault of the release."""


class ListedError(HarnessError):
    """One whose message ends in a list, such as of commands to choose from."""

    def __init__(self, message: str, lines: list[str]) -> None:
        super().__init__("\n  ".join([message, *lines]))
        self.message, self.lines = message, lines
