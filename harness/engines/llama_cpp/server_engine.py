"""What the coordinator knows of llama-server, where the harness is to start it."""

from dataclasses import replace
from pathlib import Path

from harness.core.parallel import Layout
from harness.core.shape import Needs, Shape
from harness.engine import EngineOptions, OneProcess, UsualVariant
from harness.engines.llama_cpp.binding import SERVER_PROGRAM
from harness.engines.llama_cpp.engine import LlamaCppEngine, LlamaCppInstallation, build_for
from harness.install.environment import Environment
from harness.support.dtypes import QUANTIZED

_SET_BY_THE_HARNESS = dict.fromkeys(
    ("model", "model_url", "hf_repo", "hf_file", "models_dir", "models_preset"), "`path`"
)
_SET_BY_THE_HARNESS |= dict.fromkeys(
    ("host", "port", "api_key", "api_key_file", "api_prefix"), "a free port of loopback"
)


class LlamaServerInstallation(LlamaCppInstallation):
    def environment(self, options: EngineOptions, base: Environment) -> Environment:
        environment, build = super().environment(options, base), build_for(options, base)
        programs = (folder / "llama-server" for folder in (build.root / "bin", build.libraries, build.root))
        program = next((str(each) for each in programs if each.is_file()), "")
        return replace(environment, variables={**environment.variables, SERVER_PROGRAM: program})


class LlamaServerEngine(LlamaCppEngine):
    title = "llama-server"
    backend = ""
    launcher = "harness.engines.llama_cpp.launcher:LlamaServerProcess"
    sharding = OneProcess(title)
    installation = LlamaServerInstallation("llama-cpp", imports=("gguf",))
    usual = UsualVariant()
    tables = {name: kind for name, kind in LlamaCppEngine.tables.items() if name != "load"}  # that has its flags

    def recognises(self, path: Path) -> bool:
        """A file is llama.cpp's, unless a variant or --engine asks for the server."""
        return False

    def models_among(self, files: object) -> dict[str, list[str]]:
        return {}

    def check_options(self, options: EngineOptions) -> None:
        super().check_options(options)
        for key in (key for key in options.load if key.replace("-", "_") in _SET_BY_THE_HARNESS):
            source = _SET_BY_THE_HARNESS[key.replace("-", "_")]
            raise ValueError(f"the harness sets {key!r} itself, from {source}. Remove it from `load`")

    def needs(self, shape: Shape, options: EngineOptions, dtype: str, layout: Layout, device: str) -> Needs:
        return super().needs(shape, options, QUANTIZED, layout, device)

    def low_memory_options(self, options: EngineOptions) -> dict[str, bool]:
        return {}

    def first_variant(self, shape: Shape) -> str:
        return ""
