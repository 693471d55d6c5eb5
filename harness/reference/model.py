"""A whole transformers model behind the backends' methods."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from harness.protocol import Encoding, Generation, Load, Request, Search, Unsupported
from harness.reference import architecture
from harness.reference.loading import from_pretrained
from harness.reference.tasks import TASKS
from harness.support import cuda
from harness.trace.golden import Facts
from harness.trace.sketch import Floats
from harness.wire.messages import Context

_DTYPES = ("float32", "float16", "bfloat16")
_USABLE_GPU_SHARE = 0.8  # the rest is for activations


def cuda_is_usable() -> bool:
    return bool(torch.cuda.is_available())


def reference_options() -> dict[str, Any]:
    return {"attn_implementation": "eager"}  # sdpa drops Gemma 2's soft-cap


def load_reference(path: str, facts: Facts, context: Context, dtype: str = "float32", **options: Any) -> "WholeModel":
    device = "cuda" if context.device == "cuda" and cuda_is_usable() else "cpu"
    options |= reference_options()
    return WholeModel(
        Load(**facts.for_loading(), path=path, dtype=dtype, device=device, threads=context.threads, options=options)
    )


class WholeModel:
    def __init__(self, load: Load) -> None:
        if load.dtype not in _DTYPES:
            raise Unsupported(f"transformers does not compute in {load.dtype}")
        torch.set_num_threads(load.threads)
        torch.set_grad_enabled(False)
        # TF32 would give float32 the noise of float16.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._load = load
        self._device = torch.device("cuda", cuda.local_rank()) if load.device == "cuda" else torch.device("cpu")
        self.config = architecture.config_in(load.path)
        self._notes = _mend_alibi(self.config)
        self.model = self.load_model(load).eval().requires_grad_(False)  # for every thread
        self.task = TASKS[load.task](self.model, load, self._device)

    def load_model(self, load: Load) -> Any:
        options = dict(load.options)
        if load.device == "cuda":
            options.setdefault("device_map", {"": self._device.index})
        return from_pretrained(load.path, self.config, getattr(torch, load.dtype), **options)

    @staticmethod
    def spreading(device: str, host_memory: int, folder: Path) -> dict[str, Any]:
        """Load options that fill the GPUs, then the host's memory, and leave the rest on disk."""
        gpus = range(torch.cuda.device_count() if device == "cuda" else 0)
        room: dict[Any, int] = {gpu: int(torch.cuda.mem_get_info(gpu)[0] * _USABLE_GPU_SHARE) for gpu in gpus}
        return {"device_map": "auto", "max_memory": room | {"cpu": host_memory}, "offload_folder": str(folder)}

    def logits(self, requests: Sequence[Request], mode: str) -> Iterable[Floats]:
        return self.task.logits(requests, mode)

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> Sequence[Generation]:
        return self.task.search([Request(prompt, ()) for prompt in prompts], search)

    def encode(self, requests: Sequence[Request]) -> Sequence[Encoding]:
        return self.task.encode(requests)

    def transcribe(self, requests: Sequence[Request], search: Search) -> Sequence[Generation]:
        return self.task.transcribe(requests, search)

    def detect_language(self, requests: Sequence[Request]) -> Iterable[Mapping[int, float]]:
        return self.task.detect_language(requests)


def _mend_alibi(config: Any) -> list[str]:
    """transformers rounds Falcon's ALiBi to bfloat16 even in float32, which moves logits by up to a nat."""
    if config.model_type != "falcon" or not config.alibi:
        return []
    from transformers.models.bloom import modeling_bloom
    from transformers.models.falcon import modeling_falcon

    modeling_falcon.build_alibi_tensor = modeling_bloom.build_alibi_tensor
    return ["ALiBi was computed in float32, where transformers itself rounds it to bfloat16."]
