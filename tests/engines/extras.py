"""The engines that come as extras. Their tests skip without them, unless the variable says that they must run."""

import os

import pytest

from harness import registry
from harness.engine import EngineOptions


def needs(*names):
    lacking = " ".join(filter(None, (registry.engines()[name].installation.lacks(EngineOptions()) for name in names)))
    assert not (lacking and os.environ.get("HARNESS_TEST_EXTRAS")), lacking
    return pytest.mark.skipif(bool(lacking), reason=lacking)


def imported(name):
    return __import__(name) if os.environ.get("HARNESS_TEST_EXTRAS") else pytest.importorskip(name)
