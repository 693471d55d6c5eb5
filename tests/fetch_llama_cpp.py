"""Builds or downloads what the slow tests need of llama.cpp, where that can be had.

`make test-all` runs it. `make test-servers` adds --newest, which takes several minutes.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from harness import registry
from harness.engine import EngineOptions
from harness.engines.llama_cpp import source_build
from harness.install.index import Index
from harness.sources.environments import base_environment
from tests.models import SMOLLM2
from tests.programs import NEWEST_LLAMA_CPP


def build_the_newest():
    """With RPC, and with loadable backends, which an installation has beside its programs."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HARNESS_CACHE"] = folder
        os.environ["CMAKE_ARGS"] = "-DGGML_BACKEND_DL=ON -DGGML_RPC=ON -DGGML_NATIVE=OFF"
        (built := source_build.built()).joinpath("bin").mkdir()
        for backend in (*built.glob("lib/libggml-cpu*"), *built.glob("lib/libggml-rpc*")):
            backend.rename(built / "bin" / backend.name)
        for name in ("convert_hf_to_gguf.py", "conversion", "gguf-py"):
            shutil.move(source_build.source(Index()) / name, built)
        shutil.move(built, NEWEST_LLAMA_CPP)


llama_cpp = registry.find("llama.cpp")
if not llama_cpp.installation.lacks(EngineOptions()):
    os.environ["HARNESS_CACHE"] = str(Path(sys.argv[1], "cache"))
    llama_cpp.converter.environment(EngineOptions(), base_environment(), Index())  # its build, and its converter
    snapshot_download(**SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    if "--newest" in sys.argv and not NEWEST_LLAMA_CPP.exists():
        build_the_newest()
