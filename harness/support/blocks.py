"""Works through a matrix a block of rows at a time, on the worker's threads."""

import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")

threads = 1  # a worker sets it before its job

_MOST_IN_FLIGHT = 1 << 25  # values over all threads, so that memory does not grow with the cores
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def row_blocks(rows: int, width: int, values: int) -> list[slice]:
    """Each block has about this many values, and at least one row."""
    step = max(1, values // max(width, 1))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def map_blocks(function: Callable[[slice], T], rows: int, width: int, values: int) -> list[T]:
    """The function must not call this one."""
    blocks = row_blocks(rows, width, values)
    if len(blocks) < 2:
        return list(map(function, blocks))
    count = min(threads, max(1, _MOST_IN_FLIGHT // max(values, width)))
    return list(_executor(count).map(function, blocks))


@cache
def _executor(count: int) -> ThreadPoolExecutor:
    # malloc would give each block's memory back to the system, and taking it again costs five times the work.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    ctypes.CDLL(None).mallopt(_M_TOP_PAD, 64 << 20)  # or it unmaps each of a thread's heaps that falls empty
    return ThreadPoolExecutor(count, initializer=_use_one_core)


def _use_one_core() -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # for this thread alone
