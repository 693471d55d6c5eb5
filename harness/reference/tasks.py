"""How each kind of transformers model is asked for its output."""

import inspect
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from transformers.generation import logits_process

from harness.backends.batches import chunks, padded
from harness.backends.capabilities import ForcedRoutes, OwnHead
from harness.backends.client import NO_HEAD, Inapplicable
from harness.core.parallel import Parallel
from harness.golden import whisper_settings
from harness.golden.golden import ANY_TOKEN
from harness.golden.head import HEAD_MODULE, as_positions
from harness.golden.routes import Routing
from harness.golden.sketch import Floats
from harness.protocol import Encoding, Generation, Load, Request, Search, Unsupported
from harness.reference import architecture
from harness.reference.routers import Routers
from harness.reference.weights import text_modules
from harness.support.errors import HarnessError
from harness.tokenizer.tokenizing import load_tokenizer, vocabulary_of


class ModelTask:
    """A task's part of the backend: the methods that its probes call."""

    capabilities: tuple[type, ...] = ()
    modes: tuple[str, ...] = ("forward",)
    why_no_head = ""  # where an encoder's folder has one that cannot be run

    def __init__(self, model: Any, load: Load, device: Any) -> None:
        self._model, self._load, self._device = model, load, device
        # A stage of a pipeline has only some of the modules.
        self._whole = whole = architecture.skeleton(model.config) if load.parallel == Parallel.PIPELINE else model
        outputs = whole.get_output_embeddings()
        self.width = int(outputs.weight.shape[0]) if outputs else architecture.embedding_shape(whole)[0]

    def settings(self) -> dict[str, Any]:
        return {}

    def _padded(self, rows: Sequence[Sequence[int]], *, left: bool = False) -> dict[str, Any]:
        ids, mask = (torch.from_numpy(each).to(self._device) for each in padded(rows, left=left))
        return {"input_ids": ids, "attention_mask": mask}


class Encoder(ModelTask):
    capabilities = (OwnHead,)
    gives_states, leaves_normalizing = True, False

    def head(self, requests: Sequence[Request]) -> list[Floats]:
        if not hasattr(self._model, HEAD_MODULE):
            raise Unsupported(self.why_no_head) if self.why_no_head else Inapplicable(NO_HEAD)
        states, lengths = as_positions(self._run(requests).last_hidden_state), [len(x.prompt) for x in requests]
        return list(map(_array, getattr(self._model, HEAD_MODULE)(states, lengths)))

    def _run(self, requests: Sequence[Request]) -> Any:
        if requests[0].features is not None:
            pixels = torch.tensor(np.array([request.features for request in requests]))
            return self._model(pixel_values=pixels.to(self._device, self._model.dtype))
        inputs = self._padded([request.prompt for request in requests])
        if any(request.token_types for request in requests):
            types = self._padded([request.token_types or [0] * len(request.prompt) for request in requests])
            inputs["token_type_ids"] = types["input_ids"]
        return self._model(**inputs)

    def encode(self, requests: Sequence[Request]) -> list[Encoding]:
        output = self._run(requests)
        pooled = getattr(output, "pooler_output", None)
        return [
            Encoding(
                _array(states[: len(request.prompt) or None]), None if pooled is None else _array(pooled[row]).ravel()
            )
            for row, (request, states) in enumerate(zip(requests, as_positions(output.last_hidden_state), strict=True))
        ]


class _Generating(ModelTask):
    def __init__(self, model: Any, load: Load, device: Any) -> None:
        super().__init__(model, load, device)
        self._declared = model.generation_config
        start = architecture.start_id(self._declared, model.config) if load.start_id is None else load.start_id
        self.lead: list[Any] = [start, *load.prefix]  # what a decoder starts from
        # Sampling, penalties and forced tokens are choices of the caller's, not part of the model.
        model.generation_config = transformers.GenerationConfig(
            pad_token_id=0, decoder_start_token_id=start if model.config.is_encoder_decoder else None
        )
        if unknown := [key for key in load.decode if not hasattr(model.generation_config, key)]:
            raise HarnessError(f"transformers has no decode option {unknown[0]!r}. See its GenerationConfig.")
        # Marian's last token is its padding, which it may never produce and which converters drop.
        self._dropped = [self.width - 1] if model.config.model_type == "marian" else []
        self.width -= len(self._dropped)

    def logits(self, requests: Sequence[Request], mode: str) -> Iterator[Floats]:
        rows = list(self._forward(requests) if mode == "forward" else self._stepwise(requests))
        return (_array(row[:, : self.width]) for row in rows)

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> list[Generation]:
        return self.search([Request(prompt, ()) for prompt in prompts], search)

    def search(self, requests: Sequence[Request], search: Search, processors: Sequence[Any] = ()) -> list[Generation]:
        ends = list(self._load.end_ids) if search.end_id is None else [search.end_id]
        options: dict[str, Any] = dict(self._load.decode) if search.production else {}
        if search.beams > 1:
            options |= {"num_beams": search.beams, "length_penalty": 0.0, "output_scores": True}
        if self._dropped:
            options |= {"suppress_tokens": self._dropped, "renormalize_logits": True}
        options |= {"eos_token_id": ends or None, "max_new_tokens": search.max_new_tokens}
        tokens, result = self._generate(requests, processors, **options)
        scores = result.sequences_scores.tolist() if search.beams > 1 else [None] * len(tokens)
        # What follows the EOS token is the batch's padding.
        lengths = [next((i + 1 for i, token in enumerate(row) if token in ends), len(row)) for row in tokens]
        return [Generation(row[:length], score) for row, length, score in zip(tokens, lengths, scores, strict=True)]

    def _forward(self, requests: Sequence[Request]) -> Iterator[Any]:
        raise NotImplementedError

    def _start(self, requests: Sequence[Request]) -> dict[str, Any]:
        """The inputs of `generate`."""
        raise NotImplementedError

    def _generate(self, requests: Sequence[Request], processors: Sequence[Any], **options: Any) -> tuple[Any, Any]:
        inputs = self._start(requests)
        # Whisper's own `generate` cuts audio into segments and retries; the plain one decodes once.
        generate = transformers.GenerationMixin.generate if "input_features" in inputs else type(self._model).generate
        options["logits_processor"] = transformers.LogitsProcessorList(processors)
        result = generate(self._model, **inputs, return_dict_in_generate=True, **options)
        given = inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"]
        return result.sequences[:, given.shape[1] :].tolist(), result

    def _stepwise(self, requests: Sequence[Request]) -> Iterator[Any]:
        """Gets the logits from `generate` itself, with its cache and its padding, forced along the targets."""
        targets, steps = self._padded([request.target for request in requests])["input_ids"], []

        def force(_: Any, scores: Any) -> Any:
            steps.append(scores)
            forced = targets[:, len(steps) - 1, None].to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, forced, 0)

        self._generate(requests, [force], max_new_tokens=targets.shape[1])
        for request, row in zip(requests, torch.stack(steps, dim=1), strict=True):
            yield row[: len(request.target)]


class Decoder(_Generating):
    capabilities = (ForcedRoutes,)

    def __init__(self, model: Any, load: Load, device: Any) -> None:
        super().__init__(model, load, device)
        self.routers = Routers(model)
        has_a_state = getattr(model, "_is_stateful", False) or any(
            isinstance(module, torch.nn.Conv1d) for _, module in text_modules(self._whole)
        )
        self.modes = ("forward", "prefill", "chunked") if has_a_state else ("forward", "prefill")

    def route_by(self, routing: Routing | None) -> None:
        self.routers.routing = routing

    def logits(self, requests: Sequence[Request], mode: str) -> Iterator[Floats]:
        return iter(list(map(self._in_chunks, requests))) if mode == "chunked" else super().logits(requests, mode)

    def _in_chunks(self, request: Request) -> Floats:
        ids, rows = self._padded([[*request.prompt, *request.target[:-1]]])["input_ids"], []
        cache: dict[str, Any] = {}
        for chunk in chunks(ids.shape[1]):
            self.routers.see(ids[:, : chunk.stop])
            output = self._model(input_ids=ids[:, chunk], use_cache=True, **cache)
            cache = {name: output[name] for name in ("cache", "past_key_values", "cache_params") if name in output}
            rows.append(output.logits[0, max(0, len(request.prompt) - 1 - chunk.start) :])
        return _array(torch.cat(rows))

    def _start(self, requests: Sequence[Request]) -> dict[str, Any]:
        return self._padded([request.prompt for request in requests], left=True)

    def _forward(self, requests: Sequence[Request]) -> Iterator[Any]:
        inputs = self._padded([[*request.prompt, *request.target[:-1]] for request in requests])
        length = inputs["input_ids"].shape[1]
        if "logits_to_keep" in inspect.signature(type(self._model).forward).parameters:
            inputs["logits_to_keep"] = length - min(len(request.prompt) for request in requests) + 1
        self.routers.see(**inputs)
        logits = self._model(**inputs, use_cache=False).logits
        for request, row in zip(requests, logits, strict=True):
            yield row[len(request.prompt) - 1 - (length - len(row)) :][: len(request.target)]


class EncoderDecoder(_Generating):
    modes: tuple[str, ...] = ("forward", "prefill")

    def _source(self, requests: Sequence[Request]) -> dict[str, Any]:
        return self._padded([request.prompt for request in requests])

    def _leads(self, requests: Sequence[Request]) -> list[list[int]]:
        return [self.lead] * len(requests)

    def _start(self, requests: Sequence[Request]) -> dict[str, Any]:
        return self._source(requests) | {"decoder_input_ids": self._padded(self._leads(requests))["input_ids"]}

    def _forward(self, requests: Sequence[Request]) -> Iterator[Any]:
        pairs = list(zip(self._leads(requests), requests, strict=True))
        targets = self._padded([[*lead, *request.target[:-1]] for lead, request in pairs])
        logits = self._model(
            **self._source(requests),
            decoder_input_ids=targets["input_ids"],
            decoder_attention_mask=targets["attention_mask"],
            use_cache=False,
        ).logits
        for (lead, request), row in zip(pairs, logits, strict=True):
            yield row[len(lead) - 1 :][: len(request.target)]


class Speech(EncoderDecoder):
    modes = ("forward",)

    def __init__(self, model: Any, load: Load, device: Any) -> None:
        super().__init__(model, load, device)
        self._vocabulary = vocabulary_of(load_tokenizer(load.path))
        self._no_timestamps = self._vocabulary.index(whisper_settings.NO_TIMESTAMPS)
        self.languages = sorted((getattr(self._declared, "lang_to_id", None) or {}).values())

    def settings(self) -> dict[str, Any]:
        return whisper_settings.comparable(
            self._vocabulary,
            tokenizer=self._vocabulary,
            mels=self._model.config.num_mel_bins,
            languages=self.languages or None,
            alignment_heads=getattr(self._declared, "alignment_heads", None),
            suppressed=self._declared.suppress_tokens or [],
            suppressed_first=self._declared.begin_suppress_tokens or [],
        )

    def detect_language(self, requests: Sequence[Request]) -> list[dict[int, float]]:
        starts = [Request(self.lead, [0], features=request.features) for request in requests]
        shares = [row[0, self.languages].double().softmax(0).tolist() for row in self._forward(starts)]
        return [dict(zip(self.languages, each, strict=True)) for each in shares]

    def transcribe(self, requests: Sequence[Request], search: Search) -> list[Generation]:
        return self.search(requests, search, self._rules(requests[0].prompt) if search.beams == 1 else [])

    def choose(self, request: Request, limit: int, count: int) -> tuple[list[int], list[dict[str, float]]]:
        """A transcript, and at each step how far the next best tokens that the rules allow are behind."""
        steps: list[dict[str, float]] = []
        rules, first = self._rules(request.prompt), self._no_timestamps + 1

        def note(ids: Any, scores: Any) -> Any:
            values, tokens = rules(ids, scores.clone())[0].topk(count)
            pairs = zip(tokens.tolist(), (values[0] - values).tolist(), strict=True)
            steps.append({str(token): behind for token, behind in pairs if np.isfinite(behind)})
            # A timestamp is forced where all timestamps together beat the best word, and that too can tie.
            allowed = self._rules(request.prompt, weigh=False)(ids, scores.clone())[0]
            gap = abs(float(allowed[first:].logsumexp(0) - allowed[:first].max()))
            if request.prompt[-1] != self._no_timestamps and np.isfinite(gap):
                steps[-1][ANY_TOKEN] = gap
            return scores

        (generation,) = self.search([request], Search(max_new_tokens=limit), [note, *rules])
        return list(generation.tokens), steps

    def _rules(self, prompt: Sequence[int], *, weigh: bool = True) -> Any:
        declared, rules = self._declared, transformers.LogitsProcessorList()
        if declared.suppress_tokens:
            rules.append(logits_process.SuppressTokensLogitsProcessor(declared.suppress_tokens, device=self._device))
        if first := declared.begin_suppress_tokens:
            rules.append(logits_process.SuppressTokensAtBeginLogitsProcessor(first, len(prompt), device=self._device))
        if prompt[-1] != self._no_timestamps:
            values = SimpleNamespace(
                no_timestamps_token_id=self._no_timestamps,
                eos_token_id=self._load.end_ids[0],
                max_initial_timestamp_index=whisper_settings.LATEST_FIRST_TIMESTAMP,
            )
            rules.append(logits_process.WhisperTimeStampLogitsProcessor(values, len(prompt), weigh))
        return rules

    def _source(self, requests: Sequence[Request]) -> dict[str, Any]:
        features = torch.tensor(np.array([request.features for request in requests]))
        return {"input_features": features.to(self._device, self._model.dtype)}

    def _leads(self, requests: Sequence[Request]) -> list[list[int]]:
        return [list(request.prompt) for request in requests]


def _array(tensor: Any) -> Floats:
    return np.asarray(tensor.float().cpu().numpy())


TASKS: dict[str, type[ModelTask]] = {
    "decoder": Decoder,
    "encoder-decoder": EncoderDecoder,
    "encoder": Encoder,
    "speech": Speech,
}
