"""How a worker fails, and how its exception is described."""

import errno
import os
from dataclasses import dataclass
from enum import StrEnum

from harness.core.finding import SkipCause
from harness.protocol import Unsupported
from harness.support.errors import BrokenLibrary, HarnessError
from harness.support.messages import Phrase

_OUT_OF_MEMORY = ("out of memory", "bad_alloc", "allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


class FailureKind(StrEnum):
    CRASH = "crash"
    HANG = "hang"
    OOM = "oom"
    USER = "user"  # a usage error, or a wrong case file
    IMPORT = "import"  # a library that is installed does not import
    DISK = "disk"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    reason: Phrase
    details: str = ""
    exception: str = ""  # its type, where the worker raised one
    raised: Phrase = ""  # that exception's own words, without who raised it and when


class StepFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure.reason))
        self.failure = failure


class NotMeasured(Exception):
    """A step could not run on the reference, which is no fault of the model under test."""

    def __init__(self, reason: Phrase, cause: SkipCause) -> None:
        self.reason, self.cause = reason, cause


def failure_of(error: Exception) -> Failure:
    reason = error.phrase if isinstance(error, HarnessError) else describe_error(error)
    return Failure(_kind_of(error), reason, exception=type(error).__name__, raised=reason)


def describe_error(error: BaseException) -> str:
    if isinstance(error, HarnessError | Unsupported):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)


def is_disk_full(error: BaseException) -> bool:
    """Looks for the system's own words, as libraries wrap the OSError in errors of their own."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def _kind_of(error: Exception) -> FailureKind:
    if is_disk_full(error):
        return FailureKind.DISK
    if isinstance(error, BrokenLibrary):
        return FailureKind.IMPORT
    if isinstance(error, HarnessError):
        return FailureKind.USER
    if isinstance(error, Unsupported):
        return FailureKind.UNSUPPORTED
    return FailureKind.OOM if is_out_of_memory(error) else FailureKind.CRASH
