"""transformers, whole or sharded. It also serves as the reference."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from harness.errors import HarnessError
from harness.protocol import Generation, Load, Loaded, Request, Search, Unsupported
from harness.trace.sketch import Floats
from harness.worker import cuda
from harness.worker.backends import sharding

_DTYPES = ("float32", "float16", "bfloat16")
_USABLE_GPU_SHARE = 0.8  # the rest is for activations


def cuda_is_usable() -> bool:
    return bool(torch.cuda.is_available())


def vocabulary_of(tokenizer: Any) -> list[str]:
    return [token for token, _ in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])]


class Transformers:
    def __init__(self, load: Load) -> None:
        if load.dtype not in _DTYPES:
            raise Unsupported(f"transformers does not compute in {load.dtype}")
        torch.set_num_threads(load.threads)
        torch.set_grad_enabled(False)
        # TF32 would give float32 the noise of float16.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._load = load
        self._device = torch.device("cuda", cuda.local_rank()) if load.device == "cuda" else torch.device("cpu")
        self.config = transformers.AutoConfig.from_pretrained(load.path, trust_remote_code=False)
        self.model = self.load_model(load).eval()

        declared = self.model.generation_config
        starts = (getattr(c, "decoder_start_token_id", None) for c in (declared, self.config))
        self.start_id = next((token for token in starts if token is not None), declared.bos_token_id)
        # Sampling, penalties and forced tokens are choices of the caller's, not part of the model.
        self.model.generation_config = transformers.GenerationConfig(
            pad_token_id=0, decoder_start_token_id=self.start_id if load.task != "decoder" else None
        )
        if unknown := [key for key in load.decode if not hasattr(self.model.generation_config, key)]:
            raise HarnessError(f"transformers has no decode option {unknown[0]!r}. See its GenerationConfig.")
        self.output_width = int(self.model.get_output_embeddings().weight.shape[0])
        # Marian's last token is its padding, which it may never produce and which converters drop.
        self._dropped = [self.output_width - 1] if self.config.model_type == "marian" else []
        self.output_width -= len(self._dropped)
        self._task = (_Decoder if load.task == "decoder" else _EncoderDecoder)(self.model, self._device)

    def load_model(self, load: Load) -> Any:
        if load.ranks > 1:
            return sharding.load_sharded(load, self.config, self._device)
        options = dict(load.options)
        if load.device == "cuda":
            options.setdefault("device_map", {"": self._device.index})
        return sharding.from_pretrained(load.path, self.config, getattr(torch, load.dtype), **options)

    @staticmethod
    def spreading(device: str, host_memory: int, folder: Path) -> dict[str, Any]:
        """Load options that fill the GPUs, then the host's memory, and leave the rest on disk."""
        gpus = range(torch.cuda.device_count() if device == "cuda" else 0)
        room: dict[Any, int] = {gpu: int(torch.cuda.mem_get_info(gpu)[0] * _USABLE_GPU_SHARE) for gpu in gpus}
        return {"device_map": "auto", "max_memory": room | {"cpu": host_memory}, "offload_folder": str(folder)}

    @staticmethod
    def lacks_cuda() -> str:
        return "" if cuda_is_usable() else f"torch {torch.__version__} finds no GPU"

    def describe(self) -> Loaded:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._load.path, trust_remote_code=False)
        share = sharding.share_of(self.model, self.config)
        shared = self._load.shared_gpu and self._load.device == "cuda"
        return Loaded(
            computed=str(self.model.get_input_embeddings().weight.dtype).removeprefix("torch."),
            modes=("forward", "prefill"),
            concurrent=self._load.ranks == 1,
            rank_bytes=share.rank_bytes,
            whole_bytes=share.whole_bytes,
            split_layers=share.split_layers,
            vocabulary=vocabulary_of(tokenizer),
            notes=["There are fewer GPUs than ranks, so ranks shared one, over gloo and not NCCL."] * shared,
        )

    def logits(self, requests: Sequence[Request], mode: str) -> Iterable[Floats]:
        with torch.no_grad():  # the setting is a thread's own
            rows = list(self._task.forward(requests) if mode == "forward" else self._stepwise(requests))
        return (row[:, : self.output_width].float().cpu().numpy() for row in rows)

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> Sequence[Generation]:
        ends = list(self._load.end_ids) if search.end_id is None else [search.end_id]
        options: dict[str, Any] = dict(self._load.decode) if search.production else {}
        if search.beams > 1:
            options |= {"num_beams": search.beams, "length_penalty": 0.0, "output_scores": True}
        if self._dropped:
            options["suppress_tokens"] = self._dropped
        options |= {"eos_token_id": ends or None, "max_new_tokens": search.max_new_tokens}
        tokens, result = self._generate(prompts, **options)
        scores = result.sequences_scores.tolist() if search.beams > 1 else [None] * len(tokens)
        # What follows the end token is the batch's padding.
        lengths = [next((i + 1 for i, token in enumerate(row) if token in ends), len(row)) for row in tokens]
        return [Generation(row[:length], score) for row, length, score in zip(tokens, lengths, scores, strict=True)]

    def close(self) -> None:
        if self._load.ranks > 1:
            torch.distributed.barrier()  # a rank that leaves early would break the others' last collective

    def _generate(self, prompts: Sequence[Sequence[int]], **options: Any) -> tuple[list[list[int]], Any]:
        decoder = self._load.task == "decoder"
        inputs = _padded(prompts, self._device, left=decoder)
        result = self.model.generate(**inputs, return_dict_in_generate=True, **options)
        return result.sequences[:, inputs["input_ids"].shape[1] if decoder else 1 :].tolist(), result

    def _stepwise(self, requests: Sequence[Request]) -> Iterator[Any]:
        """Through `generate` itself, with its cache and its padding, forced along the targets."""
        targets, steps = _padded([request.target for request in requests], self._device)["input_ids"], []

        def force(_: Any, scores: Any) -> Any:
            steps.append(scores)
            forced = targets[:, len(steps) - 1, None].to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, forced, 0)

        self._generate(
            [request.prompt for request in requests],
            max_new_tokens=targets.shape[1],
            logits_processor=transformers.LogitsProcessorList([force]),
        )
        for request, row in zip(requests, torch.stack(steps, dim=1), strict=True):
            yield row[: len(request.target)]


def _padded(rows: Sequence[Sequence[int]], device: Any, *, left: bool = False) -> dict[str, Any]:
    ids = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.long)
    mask = torch.zeros_like(ids)
    for index, row in enumerate(rows):
        span = slice(-len(row), None) if left else slice(len(row))
        ids[index, span], mask[index, span] = torch.tensor(row), 1
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


class _Decoder:
    def __init__(self, model: Any, device: Any) -> None:
        self._model, self._device = model, device
        self._trims = "logits_to_keep" in inspect.signature(type(model).forward).parameters

    def forward(self, requests: Sequence[Request]) -> Iterator[Any]:
        inputs = _padded([[*request.prompt, *request.target[:-1]] for request in requests], self._device)
        length = inputs["input_ids"].shape[1]
        if self._trims:
            inputs["logits_to_keep"] = length - min(len(request.prompt) for request in requests) + 1
        logits = self._model(**inputs, use_cache=False).logits
        for request, row in zip(requests, logits, strict=True):
            yield row[len(request.prompt) - 1 - (length - len(row)) :][: len(request.target)]


class _EncoderDecoder:
    def __init__(self, model: Any, device: Any) -> None:
        self._model, self._device = model, device
        self._start = model.generation_config.decoder_start_token_id

    def forward(self, requests: Sequence[Request]) -> Iterator[Any]:
        targets = _padded([[self._start, *request.target[:-1]] for request in requests], self._device)
        logits = self._model(
            **_padded([request.prompt for request in requests], self._device),
            decoder_input_ids=targets["input_ids"],
            decoder_attention_mask=targets["attention_mask"],
            use_cache=False,
        ).logits
        for request, row in zip(requests, logits, strict=True):
            yield row[: len(request.target)]
