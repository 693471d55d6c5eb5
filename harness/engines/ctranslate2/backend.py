"""CTranslate2: loading a folder, and what the engine then holds."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.backends.capabilities import SpeechFrontEnd
from harness.core.shape import bytes_of
from harness.core.trace import UNCOUNTED
from harness.engines.ctranslate2 import stand_in
from harness.engines.ctranslate2.artifact import ConvertedFolder
from harness.engines.ctranslate2.folder import FolderTensor, without_added_tokens
from harness.engines.ctranslate2.front_end import FasterWhisper
from harness.engines.ctranslate2.tasks import TASKS, EngineTask, ct2
from harness.protocol import Load, Loaded, Unsupported
from harness.support import cuda
from harness.support.errors import HarnessError

# The `decode` options that the harness sets itself.
_LENGTHS = ("max_length", "max_decoding_length")
_OURS = (*_LENGTHS, "asynchronous", "return_alternatives", "return_end_token", "include_prompt_in_result")


class CTranslate2:
    capabilities = (SpeechFrontEnd,)

    def __init__(self, load: Load) -> None:
        supported = ct2.get_supported_compute_types(load.device)
        if load.dtype not in supported:
            raise Unsupported(f"CTranslate2 cannot compute in {load.dtype} on this {load.device.upper()}")
        self._load, self._artifact = load, ConvertedFolder(Path(load.path))
        self._folder = self._artifact.folder
        if not (task := TASKS[load.task]).engine:
            raise HarnessError(f"CTranslate2 {ct2.__version__} has no {load.task} models. Use 3.16 or later.")
        _check_options("load", load.options, task.engine.__init__, ("device", "compute_type", "tensor_parallel"))
        _check_options("decode", load.decode, getattr(task.engine, task.method), _OURS)
        options = {"intra_threads": load.threads} | dict(load.options)
        if load.ranks > 1:
            options |= _prepare_ranks(load)
        with without_added_tokens(self._folder) as path:
            self._engine = task.engine(str(path), load.device, compute_type=load.dtype, **options)
        if load.ranks > 1 and load.device == "cpu" and not stand_in.elements_held():
            raise Unsupported("this build of CTranslate2 does not call the stand-in library: install PyPI's wheel")
        found = (ct2.MpiInfo.getCurRank(), ct2.MpiInfo.getNRanks()) if load.ranks > 1 else (0, 1)
        if found != (load.rank, load.ranks):
            raise HarnessError(
                f"CTranslate2 takes itself for rank {found[0]} of {found[1]}, not {load.rank} of {load.ranks}. "
                "The libmpi.so.40 that it loaded does not belong to the Open MPI that launched it."
            )
        self._task: EngineTask = task(self._engine, self._folder, load)

    @staticmethod
    def lacks_cuda() -> str:
        if not ct2.get_cuda_device_count():
            return "CTranslate2 finds no GPU"
        major = 11 if ct2.__version__.startswith("3.") else 12
        try:
            cuda.load_library(f"libcublas.so.{major}", f"nvidia-cublas-cu{major}")
        except HarnessError as error:
            return str(error)
        return ""

    def describe(self) -> Loaded:
        load, folder = self._load, self._folder
        # Before 3.17 the type cannot be read back, and an unsupported one is refused.
        computed = getattr(self._engine, "compute_type", load.dtype)
        computed = "int8_float32" if computed == "int8" else computed
        saturates = load.device == "cpu" and computed.startswith("int8") and not _has_vnni()
        held = stand_in.elements_held()
        shares = {name: held[name] / math.prod(t.shape) if name in held else 1 for name, t in folder.tensors.items()}
        sizes = {name: _loaded_size(name, tensor, computed) for name, tensor in folder.tensors.items()}
        kept = round(sum(size * shares[name] for name, size in sizes.items()))
        notes = []
        if saturates:
            notes.append("This CPU's int8 multiplications saturate at 16 bits, which the limit allows for.")
        if len(load.end_ids) > 1 and load.task != "encoder" and "end_token" not in load.decode:
            ends = [self._task.vocabulary[token] for token in load.end_ids]
            notes.append(f"The model has several EOS tokens and a folder names one. Decode with end_token={ends}.")
        files = self._artifact.contents()
        return replace(
            files,
            computed=computed,
            modes=self._task.modes,
            concurrent=load.ranks == 1,
            saturates=saturates,
            rank_bytes=kept if held or load.ranks == 1 else UNCOUNTED,
            whole_bytes=sum(sizes.values()),
            split_layers=[name for name, share in shares.items() if share < 1 and name.endswith("/weight")],
            notes=[*notes, *files.notes],
        )

    def __getattr__(self, name: str) -> Any:
        """The methods that probes call are the task's."""
        return getattr(self._task, name)

    def front_end(self) -> FasterWhisper:
        return FasterWhisper(self._load)

    def close(self) -> None:
        if self._load.ranks > 1:
            # The engine leaves this to an exit handler; without it, mpirun ends the slower ranks.
            ctypes.CDLL("libmpi.so.40").MPI_Finalize()


def _loaded_size(name: str, tensor: FolderTensor, computed: str) -> int:
    """The engine converts weights as it loads them."""
    if not tensor.shape or tensor.dtype == "int32":
        return tensor.size
    quantized = name.endswith("/weight") and len(tensor.shape) > 1
    return math.prod(tensor.shape) * bytes_of(computed if quantized else computed.removeprefix("int8_"))


def _prepare_ranks(load: Load) -> dict[str, Any]:
    """The constructor's options for tensor parallel. In a rehearsal, the stand-in library switches it on."""
    rehearsed = load.device == "cpu"
    if not hasattr(ct2, "MpiInfo"):
        raise Unsupported(f"CTranslate2 {ct2.__version__} has no tensor parallel: use 4.1.0 or later")
    if rehearsed or stand_in.LIBRARY:
        stand_in.attach(rehearse=rehearsed)
    if rehearsed:
        return {}
    cuda.load_library("libnccl.so.2", "nvidia-nccl-cu12")
    return {"tensor_parallel": True}


def _check_options(table: str, options: Iterable[str], function: Any, ours: Sequence[str]) -> None:
    known = [name for name in re.findall(r"(\w+): ", function.__doc__.split("\n")[0])[2:] if name not in ours]
    for name in options:
        if name in ours:
            raise HarnessError(f"The harness sets {name!r} itself. Remove it from the variant's `{table}` table.")
        if name not in known:
            raise HarnessError(
                f"CTranslate2 {ct2.__version__} has no {table} option {name!r}. It takes: {', '.join(known)}."
            )


def _has_vnni() -> bool:
    """Whether int8 products add up in 32 bits, by the CPU and by the limit set on its library."""
    if platform.machine() != "x86_64":
        return True
    cpu = Path("/proc/cpuinfo").read_text()
    mkl = os.environ.get("CT2_USE_MKL", str("GenuineIntel" in cpu)).lower() in ("1", "true")
    variables = ("MKL_ENABLE_INSTRUCTIONS",) if mkl else ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
    limit = next((os.environ[name].upper() for name in variables if name in os.environ), "")
    return "_vnni" in cpu and limit not in ("SSE41", "SSE4_2", "AVX", "AVX2", "AVX512", "AVX512_CORE")
