"""The worker's side of `stand_in.c`. Import this before ctranslate2, or the wheel keeps its own functions."""

import ctypes
import os
from pathlib import Path

from harness.protocol import Unsupported

VARIABLE = "HARNESS_STAND_IN"  # the path of the compiled library

LIBRARY = ctypes.CDLL(os.environ[VARIABLE], ctypes.RTLD_GLOBAL) if VARIABLE in os.environ else None


def attach(*, rehearse: bool) -> None:
    """Raises `Unsupported` where the library is not loaded, or does not fit this build of CTranslate2."""
    if not LIBRARY:
        raise Unsupported("there is no stand-in library to rehearse with: install gcc, or set CC")
    mapped = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    wheel = next((path for path in mapped if Path(path).name.startswith("libctranslate2")), "libctranslate2")
    LIBRARY.stand_in_attach.restype = ctypes.c_char_p
    if missing := LIBRARY.stand_in_attach(os.fsencode(wheel), rehearse):
        raise Unsupported(
            f"this build of CTranslate2 or of Open MPI lacks the symbol {missing.decode()}: "
            "install PyPI's x86-64 wheel of ctranslate2 4.1.0 or later"
        )


def elements_held() -> dict[str, int]:
    """The size of each tensor as this rank kept it. Empty without the library."""
    if not LIBRARY:
        return {}
    LIBRARY.stand_in_tally.restype = ctypes.c_char_p
    lines = [line.rpartition(" ") for line in LIBRARY.stand_in_tally().decode().splitlines()]
    # The first line for a name is from the file. A later one is a conversion of it.
    return {name: int(count) for name, _, count in reversed(lines)}
