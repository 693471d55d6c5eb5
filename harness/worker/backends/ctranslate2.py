"""CTranslate2's Translator and Generator. What differs between its releases is decided here."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.errors import HarnessError
from harness.folder import Folder, read_folder
from harness.protocol import Generation, Load, Loaded, Request, Search, Unsupported
from harness.trace.sketch import Floats
from harness.worker import cuda


def _import_runtime() -> Any:
    """Releases before 4.8 import torch and transformers for their converters, unless those are hidden."""
    hidden = [name for name in ("torch", "transformers", "huggingface_hub") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import ctranslate2
    finally:
        for name in hidden:
            del sys.modules[name]
    return ctranslate2


ct2 = _import_runtime()

# `decode` options that should change no result. They apply to every probe; the rest to one.
_NEUTRAL = ("max_batch_size", "batch_type", "max_input_length", "end_token")
_OURS = ("asynchronous", "return_end_token", "include_prompt_in_result", "max_length", "max_decoding_length")
_SPLIT = re.compile(r"/(self_attention|attention|ffn)/linear_\w+/weight$")


class CTranslate2:
    def __init__(self, load: Load) -> None:
        supported = ct2.get_supported_compute_types(load.device)
        if load.dtype not in supported:
            raise Unsupported(f"CTranslate2 cannot compute in {load.dtype} on this {load.device.upper()}")
        self._load, self._folder = load, read_folder(Path(load.path))
        task = _Decoder if load.task == "decoder" else _EncoderDecoder
        _check_options("load", load.options, task.engine().__init__, ("device", "compute_type", "tensor_parallel"))
        _check_options("decode", load.decode, getattr(task.engine(), task.method), _OURS)
        options = {"intra_threads": load.threads} | dict(load.options)
        if load.ranks > 1:
            options["tensor_parallel"] = True
            if load.device == "cuda":
                cuda.load_library("libnccl.so.2", "nvidia-nccl-cu12")
        self._engine = task.engine()(load.path, load.device, compute_type=load.dtype, **options)
        if load.ranks > 1 and (found := (ct2.MpiInfo.getCurRank(), ct2.MpiInfo.getNRanks())) != (
            load.rank,
            load.ranks,
        ):
            raise HarnessError(
                f"CTranslate2 takes itself for rank {found[0]} of {found[1]}, not {load.rank} of {load.ranks}. "
                "The libmpi.so.40 that it loaded does not belong to the Open MPI that launched it."
            )
        self._task = task(self._engine, self._folder, load)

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
        # The engine does not tell what it holds. It splits these tensors once its world has several ranks.
        split = {n: t.size for n, t in folder.tensors.items() if load.ranks > 1 and _SPLIT.search(n)}
        whole = sum(tensor.size for tensor in folder.tensors.values())
        notes = ["This CPU's int8 products saturate at 16 bits, which the budget allows for."] * saturates
        if len(load.end_ids) > 1 and "end_token" not in load.decode:
            ends = [self._task.vocabulary[token] for token in load.end_ids]
            notes.append(f"The model has several end tokens and a folder names one. Decode with end_token={ends}.")
        return Loaded(
            computed=computed,
            stored=folder.stored,
            modes=self._task.modes,
            concurrent=load.ranks == 1,
            saturates=saturates,
            rank_bytes=whole - sum(split.values()) * (load.ranks - 1) // load.ranks,
            whole_bytes=whole,
            split_layers=list(split),
            vocabulary=self._task.vocabulary,
            special_ids=self._task.special_ids(),
            notes=notes,
        )

    def logits(self, requests: Sequence[Request], mode: str) -> Iterable[Floats]:
        return self._task.logits(requests, mode)

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> Sequence[Generation]:
        return self._task.generate(prompts, search)

    def close(self) -> None:
        if self._load.ranks > 1:
            # The engine leaves this to an exit handler; without it, mpirun ends the slower ranks.
            ctypes.CDLL("libmpi.so.40").MPI_Finalize()


class _Task:
    method: str
    modes: tuple[str, ...]

    def __init__(self, engine: Any, folder: Folder, load: Load) -> None:
        self._engine, self._folder, self._load = engine, folder, load
        self.vocabulary = folder.vocabulary()
        # The first of two equal tokens wins, as in the engine.
        self._ids = {token: index for index, token in reversed(list(enumerate(self.vocabulary)))}
        self._neutral = {key: value for key, value in load.decode.items() if key in _NEUTRAL}
        self._gives_logits = "return_logits_vocab" in getattr(engine, self.method).__doc__

    def special_ids(self) -> dict[str, int]:
        keys = {"end": "eos_token", "start": "decoder_start_token", "bos": "bos_token", "unk": "unk_token"}
        config = self._folder.config
        return {role: self._ids.get(config[key], -1) for role, key in keys.items() if config.get(key)}

    def _tokens(self, ids: Sequence[int], vocabulary: Sequence[str] = ()) -> list[str]:
        vocabulary = vocabulary or self.vocabulary
        return [vocabulary[token] if token < len(vocabulary) else "" for token in ids]

    def _search_options(self, search: Search) -> dict[str, Any]:
        options = {"beam_size": search.beams, "return_end_token": True}
        if len(self._load.end_ids) > 1:
            options["end_token"] = list(self._load.end_ids)  # type: ignore[assignment]
        options |= self._load.decode if search.production else self._neutral
        if search.end_id is not None:
            options["end_token"] = self._tokens([search.end_id])[0]  # type: ignore[assignment]
        return options | ({"return_scores": True, "length_penalty": 0} if search.beams > 1 else {})


class _EncoderDecoder(_Task):
    method = "translate_batch"

    @staticmethod
    def engine() -> Any:
        return ct2.Translator

    def __init__(self, engine: Any, folder: Folder, load: Load) -> None:
        super().__init__(engine, folder, load)
        self.modes = ("cached", "forward") if self._gives_logits else ("forward",)
        self._source = folder.vocabulary("source")
        # The default cuts the input at 1,024 tokens, without a word.
        self._neutral = {"max_input_length": 0} | self._neutral
        # A folder without a start token, such as mBART's, takes it from the caller.
        given = folder.config.get("decoder_start_token", "") is None and load.start_id is not None
        self._start = self._tokens([load.start_id or 0]) if given else []

    def special_ids(self) -> dict[str, int]:
        ids = super().special_ids()
        if self._folder.flag("decoder/start_from_zero_embedding"):
            ids.pop("start", None)  # Marian's names one, and never reads it
        return ids

    def logits(self, requests: Sequence[Request], mode: str) -> Iterator[Floats]:
        sources = [self._tokens(request.prompt, self._source) for request in requests]
        targets = [self._tokens(request.target) for request in requests]
        if mode == "forward":
            options = {key: value for key, value in self._neutral.items() if key != "end_token"}
            results = self._engine.score_batch(sources, [self._start + target for target in targets], **options)
            for target, result in zip(targets, results, strict=True):
                yield np.array(result.log_probs[: len(target)], np.float32)  # it appends the end token
            return
        results = self._engine.translate_batch(
            sources,
            [self._start + target[:-1] for target in targets],
            beam_size=1,
            min_decoding_length=0,
            max_decoding_length=max(map(len, targets)),
            return_logits_vocab=True,
            **self._neutral,
        )
        for target, result in zip(targets, results, strict=True):
            yield _stack(result.logits[0][: len(target)])  # short rows run on to the longest

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> list[Generation]:
        options = {"max_input_length": 0, "min_decoding_length": 0} | self._search_options(search)
        sources = [self._tokens(prompt, self._source) for prompt in prompts]
        starts = [self._start] * len(sources) if self._start else None
        results = self._engine.translate_batch(sources, starts, max_decoding_length=search.max_new_tokens, **options)
        return [
            Generation([self._ids.get(token, -1) for token in result.hypotheses[0]], *result.scores[:1])
            for result in results
        ]


class _Decoder(_Task):
    method = "generate_batch"

    @staticmethod
    def engine() -> Any:
        return ct2.Generator

    def __init__(self, engine: Any, folder: Folder, load: Load) -> None:
        super().__init__(engine, folder, load)
        self.modes = ("forward", "cached", "prefill") if self._gives_logits else ("forward",)

    def logits(self, requests: Sequence[Request], mode: str) -> Iterator[Floats]:
        rows = [self._tokens([*request.prompt, *request.target[:-1]]) for request in requests]
        if mode == "forward":
            for request, logits in zip(requests, _array(self._engine.forward_batch(rows)), strict=True):
                yield logits[len(request.prompt) - 1 :][: len(request.target)]
            return
        # An end token's logit would be masked along a forced prefix.
        options = {"return_logits_vocab": True, "end_token": []}
        if mode == "cached":
            start = 1
            results = self._engine.generate_batch(rows, max_length=max(map(len, rows)), **options)
        else:
            # The engine prefills as far as the shortest row, and forces the rest of the longer ones.
            shortest = self._tokens(min((request.prompt for request in requests), key=len))
            start, rows = len(shortest), [*rows, shortest]
            results = self._engine.generate_batch(rows, max_length=1, include_prompt_in_result=False, **options)
        for request, result in zip(requests, results, strict=False):
            yield _stack(result.logits[0][len(request.prompt) - start :][: len(request.target)])

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> list[Generation]:
        results = self._engine.generate_batch(
            [self._tokens(prompt) for prompt in prompts],
            max_length=search.max_new_tokens,
            include_prompt_in_result=False,
            **self._search_options(search),
        )
        return [Generation(result.sequences_ids[0], *result.scores[:1]) for result in results]


def _array(view: Any) -> Floats:
    if view.device == "cuda":
        if not hasattr(view, "to_device"):
            import torch

            return np.asarray(torch.as_tensor(view, device="cuda").float().cpu())
        view = view.to(ct2.DataType.float32).to_device(ct2.Device.cpu)
    return np.array(view, dtype=np.float32)


def _stack(steps: Sequence[Any]) -> Floats:
    return np.array([_array(step).reshape(-1) for step in steps])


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
