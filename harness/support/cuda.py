"""This rank's GPU, through the driver alone: a worker may have no torch to ask."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from harness.support.errors import HarnessError


class CudaDevice:
    """Starts the GPU's context, so that what a load adds to it can be told apart."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        self._context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), local_rank())
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
        self.name = name.value.decode()
        self._before = 0
        self._before = self.used()

    def used(self) -> int:
        """Growth of the whole GPU's use since the start: other processes on it count too."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return max(0, total.value - free.value - self._before)

    def _call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._driver, function)(*arguments):
            raise RuntimeError("CUDA is out of memory" if code == 2 else f"{function} failed with CUDA error {code}")


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def load_library(name: str, package: str) -> None:
    """Loads a CUDA library from the system, or from NVIDIA's wheels, where the loader does not look."""
    wheels = [path for entry in sys.path for path in Path(entry).glob(f"nvidia/*/lib/{name}")]
    for candidate in (name, *wheels):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(candidate), mode=ctypes.RTLD_GLOBAL)
            return
    raise HarnessError(f"{name} is missing (pip install {package})")
