"""The one error that users are meant to see."""


class HarnessError(Exception):
    """A wrong call, case file or installation. The message names the cause and the mend."""
