"""The systems that the harness runs on. Every way in asks here before it imports anything that is Linux's."""

import sys

from harness.support.errors import HarnessError


def require_linux() -> None:
    if sys.platform != "linux":
        raise HarnessError(f"The harness runs only on Linux, and this is {sys.platform}. Use a container, or WSL.")
