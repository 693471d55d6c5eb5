"""Builds or downloads what the tests need of llama.cpp, where that can be had. `make test-all` runs it."""

import os
import sys
from pathlib import Path

from harness import registry
from harness.engine import EngineOptions
from harness.install.index import Index
from harness.sources.environments import base_environment

llama_cpp = registry.find("llama.cpp")
if not llama_cpp.installation.lacks(EngineOptions()):
    os.environ["HARNESS_CACHE"] = str(Path(sys.argv[1], "cache"))
    llama_cpp.converter.environment(EngineOptions(), base_environment(), Index())  # its build, and its converter
