"""How an exception in a worker is described, and what kind of failure it is."""

import errno
import os

from harness.protocol import Unsupported
from harness.support.errors import BrokenLibrary, HarnessError
from harness.wire.messages import FailureKind

_OUT_OF_MEMORY = ("out of memory", "bad_alloc", "allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


def describe_error(error: BaseException) -> str:
    if isinstance(error, HarnessError | Unsupported):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)


def is_disk_full(error: BaseException) -> bool:
    """Looks for the system's own words, as libraries wrap the OSError in errors of their own."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def kind_of(error: Exception) -> FailureKind:
    if is_disk_full(error):
        return FailureKind.DISK
    if isinstance(error, BrokenLibrary):
        return FailureKind.IMPORT
    if isinstance(error, HarnessError):
        return FailureKind.USER
    if isinstance(error, Unsupported):
        return FailureKind.UNSUPPORTED
    return FailureKind.OOM if is_out_of_memory(error) else FailureKind.CRASH
