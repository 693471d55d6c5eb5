"""How each kind of CTranslate2 engine is asked for its output."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from harness.engines.ctranslate2 import stand_in  # noqa: F401  (it has to load before the wheel)
from harness.engines.ctranslate2.folder import Folder
from harness.golden import whisper_settings
from harness.golden.sketch import Floats
from harness.protocol import Encoding, Generation, Load, Request, Search, Unsupported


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
_UNSUPPRESSED: dict[str, Any] = {"suppress_blank": False, "suppress_tokens": []}  # Whisper, with every token allowed


class EngineTask:
    """A task's part of the backend: the methods that its probes call."""

    engine: Any  # the class; None where this release lacks it
    method: str  # the one that takes the `decode` table
    modes: tuple[str, ...]

    def __init__(self, engine: Any, folder: Folder, load: Load) -> None:
        self._engine, self._folder, self._load = engine, folder, load
        self.vocabulary = folder.vocabulary()
        # The first of two equal tokens wins, as in the engine.
        self._ids = {token: index for index, token in reversed(list(enumerate(self.vocabulary)))}
        self._neutral = {key: value for key, value in load.decode.items() if key in _NEUTRAL}
        self._gives_logits = "return_logits_vocab" in getattr(engine, self.method).__doc__

    def _tokens(self, ids: Sequence[int], vocabulary: Sequence[str] = ()) -> list[str]:
        vocabulary = vocabulary or self.vocabulary
        return [vocabulary[token] if token < len(vocabulary) else "" for token in ids]

    def _search_options(self, search: Search) -> dict[str, Any]:
        options: dict[str, Any] = {"beam_size": search.beams, "return_end_token": True}
        if len(self._load.end_ids) > 1:
            options["end_token"] = list(self._load.end_ids)
        options |= self._load.decode if search.production else self._neutral
        if search.end_id is not None:
            options["end_token"] = self._tokens([search.end_id])[0]
        return options | ({"return_scores": True, "length_penalty": 0} if search.beams > 1 else {})


class TranslatorTask(EngineTask):
    engine, method = ct2.Translator, "translate_batch"

    def __init__(self, engine: Any, folder: Folder, load: Load) -> None:
        super().__init__(engine, folder, load)
        self.modes = ("cached", "forward") if self._gives_logits else ("forward",)
        self._source = folder.vocabulary("source")
        # The default cuts the input at 1,024 tokens, without a word.
        self._neutral = {"max_input_length": 0} | self._neutral
        # A folder without a start token, such as mBART's, takes it from the caller.
        given = folder.special_tokens().get("decoder_start_token", "") is None and load.start_id is not None
        self._start = self._tokens([load.start_id or 0, *load.prefix] if given else load.prefix)
        self._skip = len(load.prefix)  # the steps that only force it

    def logits(self, requests: Sequence[Request], mode: str) -> Iterator[Floats]:
        sources = [self._tokens(request.prompt, self._source) for request in requests]
        targets = [self._tokens(request.target) for request in requests]
        if mode == "forward":
            options = {key: value for key, value in self._neutral.items() if key != "end_token"}
            results = self._engine.score_batch(sources, [self._start + target for target in targets], **options)
            for target, result in zip(targets, results, strict=True):
                yield np.array(result.log_probs[self._skip :][: len(target)], np.float32)  # it appends the EOS token
            return
        results = self._engine.translate_batch(
            sources,
            [self._start + target[:-1] for target in targets],
            beam_size=1,
            min_decoding_length=0,
            max_decoding_length=self._skip + max(map(len, targets)),
            return_logits_vocab=True,
            **self._neutral,
        )
        for target, result in zip(targets, results, strict=True):
            yield _stack(result.logits[0][self._skip :][: len(target)])  # short rows run on to the longest

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> list[Generation]:
        options = {"max_input_length": 0, "min_decoding_length": 0} | self._search_options(search)
        sources = [self._tokens(prompt, self._source) for prompt in prompts]
        starts = [self._start] * len(sources) if self._start else None
        options["max_decoding_length"] = self._skip + search.max_new_tokens
        results = self._engine.translate_batch(sources, starts, **options)
        return [
            Generation([self._ids.get(token, -1) for token in result.hypotheses[0][self._skip :]], *result.scores[:1])
            for result in results
        ]


class GeneratorTask(EngineTask):
    engine, method = getattr(ct2, "Generator", None), "generate_batch"

    def __init__(self, engine: Any, folder: Folder, load: Load) -> None:
        super().__init__(engine, folder, load)
        self.modes = ("forward", "cached", "prefill") if self._gives_logits else ("forward",)

    def logits(self, requests: Sequence[Request], mode: str) -> Iterator[Floats]:
        if mode == "prefill" and any(len(request.prompt) == 1 for request in requests):
            # A prompt of one token has nothing to prefill. It goes alone, as it does in `generate`.
            longer = self.logits([request for request in requests if len(request.prompt) > 1], mode)
            for request in requests:
                yield next(longer if len(request.prompt) > 1 else self.logits([request], "cached"))
            return
        rows = [self._tokens([*request.prompt, *request.target[:-1]]) for request in requests]
        if mode == "forward":
            for request, logits in zip(requests, _array(self._engine.forward_batch(rows)), strict=True):
                yield logits[len(request.prompt) - 1 :][: len(request.target)]
            return
        # An EOS token's logit would be masked along a forced prefix.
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
        if 1 == min(map(len, prompts)) < max(map(len, prompts)):
            # Beside a prompt of one token, the engine returns the other rows' prompts as their output.
            longer = iter(self.generate([prompt for prompt in prompts if len(prompt) > 1], search))
            return [next(longer) if len(prompt) > 1 else self.generate([prompt], search)[0] for prompt in prompts]
        results = self._engine.generate_batch(
            [self._tokens(prompt) for prompt in prompts],
            max_length=search.max_new_tokens,
            include_prompt_in_result=False,
            **self._search_options(search),
        )
        return [Generation(result.sequences_ids[0], *result.scores[:1]) for result in results]


class EncoderTask(EngineTask):
    engine, method = getattr(ct2, "Encoder", None), "forward_batch"
    modes = ("forward",)

    def encode(self, requests: Sequence[Request]) -> Iterator[Encoding]:
        options = {}
        if any(request.token_types for request in requests):
            options["token_type_ids"] = [list(x.token_types) or [0] * len(x.prompt) for x in requests]
        output = self._engine.forward_batch([self._tokens(request.prompt) for request in requests], **options)
        pooled = [None] * len(requests) if output.pooler_output is None else _array(output.pooler_output)
        for request, states, each in zip(requests, _array(output.last_hidden_state), pooled, strict=True):
            yield Encoding(states[: len(request.prompt)], each)


class WhisperTask(EngineTask):
    engine, method = getattr(getattr(ct2, "models", None), "Whisper", None), "generate"
    modes = ("cached",)

    def logits(self, requests: Sequence[Request], mode: str) -> Iterator[Floats]:
        if not self._gives_logits:
            raise Unsupported(f"Whisper gives no logits in CTranslate2 {ct2.__version__}")
        if any(self._ids[whisper_settings.END] < x.target[0] <= x.prompt[-1] for x in requests):
            raise Unsupported("a task token cannot be forced: the engine takes it for part of the prompt")
        steps = max(len(request.target) for request in requests)
        results = self._generate(requests, steps, beam_size=1, return_logits_vocab=True, **_UNSUPPRESSED)
        for request, result in zip(requests, results, strict=True):
            yield _stack(result.logits[0][: len(request.target)])

    def transcribe(self, requests: Sequence[Request], search: Search) -> list[Generation]:
        options: dict[str, Any] = {"beam_size": search.beams} | dict(self._load.decode if search.production else {})
        if search.beams > 1:
            options |= {"return_scores": True, "length_penalty": 0, **_UNSUPPRESSED}
        limit, end = search.max_new_tokens, self._ids[whisper_settings.END]
        # It never returns the EOS token, so output that is short of the limit is taken to have reached it.
        results = [(x.sequences_ids[0], x.scores[:1]) for x in self._generate(requests, limit, **options)]
        return [Generation([*ids, end] if len(ids) < limit else ids, *score) for ids, score in results]

    def detect_language(self, requests: Sequence[Request]) -> Iterator[dict[int, float]]:
        for shares in self._engine.detect_language(self._features(requests)):
            yield {self._ids[token]: share for token, share in shares}

    def _features(self, requests: Sequence[Request]) -> Any:
        return ct2.StorageView.from_array(np.array([request.features for request in requests], np.float32))

    def _generate(self, requests: Sequence[Request], steps: int, **options: Any) -> Any:
        # It decodes for half of max_length, and for no more than the prompt leaves of it.
        max_length = max(2 * steps, steps + len(requests[0].prompt) - 1)
        prompts = [self._tokens([*request.prompt, *request.target[:-1]]) for request in requests]
        return self._engine.generate(self._features(requests), prompts, max_length=max_length, **options)


def _array(view: Any) -> Floats:
    if not hasattr(view, "__array_interface__"):  # it is on a GPU; old releases have no `device` to ask
        if not hasattr(view, "to_device"):
            import torch

            return np.asarray(torch.as_tensor(view, device="cuda").float().cpu())
        view = view.to(ct2.DataType.float32).to_device(ct2.Device.cpu)
    return np.array(view, dtype=np.float32)


def _stack(steps: Sequence[Any]) -> Floats:
    return np.array([_array(step).reshape(-1) for step in steps])


TASKS: dict[str, type[EngineTask]] = {
    "decoder": GeneratorTask,
    "encoder-decoder": TranslatorTask,
    "encoder": EncoderTask,
    "speech": WhisperTask,
}
