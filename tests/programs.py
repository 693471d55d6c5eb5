"""The programs that some tests need, and that pip does not install: `@pytest.mark.needs("llama-server")`.

Those tests skip without them, unless a variable says that they must run.
"""

import os
import sys
from functools import cache
from pathlib import Path

import pytest

from harness import registry
from harness.engine import EngineOptions
from tests.servers import running

NEWEST_LLAMA_CPP = Path(sys.prefix, "assets/llama.cpp-newest")


@cache
def lacking(*names):
    missing = [name for name in names if not _is_installed(name)]
    variable = (
        "HARNESS_TEST_SERVERS" if {"sglang", "vllm", "the newest llama.cpp"} & set(names) else "HARNESS_TEST_PROGRAMS"
    )
    assert not (missing and os.environ.get(variable)), f"{variable} is set, and these are not installed: {missing}"
    return f"it takes {', '.join(missing)}: see .ci/run, or `make test-servers`" if missing else ""


def _is_installed(name):
    if name == "llama.cpp":
        return not registry.find(name).installation.lacks(EngineOptions())
    if name == "the newest llama.cpp":
        return NEWEST_LLAMA_CPP.exists()
    return running.is_installed(name)


def thorough(*values):
    """One more case of a test, for which CI has no time."""
    return pytest.param(*values, marks=pytest.mark.thorough)
