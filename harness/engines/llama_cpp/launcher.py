"""Starts llama-server on a GGUF file, with the variant's `load` table as its flags."""

import os
import re
from pathlib import Path

from harness.engines.llama_cpp.binding import SERVER_PROGRAM
from harness.engines.llama_cpp.file import parts_of
from harness.instances.server.process import HOST, ServerProcess, as_text
from harness.protocol import Unsupported

_CONTEXT = 4096  # by default it would take the model's whole length, for which a CPU's host may have no memory


class LlamaServerProcess(ServerProcess):
    title = "llama-server"
    ready_route = "/health"
    usage_error = re.compile(r"^error(?:: | while handling )((?:invalid )?argument.*)", re.M)
    error = re.compile(r"^.*(?:\berror\b|failed to|GGML_ASSERT).*", re.M)

    @property
    def working_folder(self) -> Path:
        return Path(self.launch.case_folder)

    def command(self) -> list[str]:
        load = self.launch.load
        if not os.environ.get(SERVER_PROGRAM):
            raise Unsupported("this build of llama.cpp has no llama-server. Name one that has, with `build`")
        options: dict[str, object] = {"threads": load.threads, "ctx_size": max(_CONTEXT, 2 * self.launch.longest)}
        options |= {"n_gpu_layers": 0} if load.device == "cpu" else {}
        options |= {"mmproj": Path(load.mmproj).absolute()} if load.mmproj else {}
        own = {"model": parts_of(Path(load.path))[0].absolute(), "host": HOST, "port": self.port}
        line = [os.environ[SERVER_PROGRAM]]
        for key, value in (options | self.options | own).items():
            flag = f"--{key.replace('_', '-')}"
            for each in value if isinstance(value, list) else [value]:
                line += [flag] if each is True else [f"--no-{flag[2:]}"] if each is False else [flag, as_text(each)]
        return line

    def write_puppet(self, folder: Path) -> Path:
        from harness.engines.llama_cpp.puppet import write_puppet

        write_puppet(Path(self.launch.load.path), folder / "puppet.gguf")
        return folder / "puppet.gguf"
