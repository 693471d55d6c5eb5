"""SGLang's dialect."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from harness.core.inputs import Conversation
from harness.golden.golden import Golden
from harness.instances.server.answers import Answer, Description, NamedWeights, Rendered, ServedPrecision, Step
from harness.instances.server.connection import Connection, Refused
from harness.instances.server.dialect import Dialect, Prompt, aligned, expect_owner, step_of
from harness.instances.server.replies import as_count, as_string
from harness.support.dtypes import parse_dtype

# The bits of a blockwise integer type that errs as much. FP8 has three of mantissa.
_BITS = {"fp8": 5.5, "int8": 6, "w8a8": 6}
_FEWEST_BITS = 4


class Sglang(Dialect):
    title = "SGLang"
    takes_ids = completes_natively = takes_template_options = True
    most_forced = 256  # it holds the logits of every forced position at once
    neutral = Dialect.neutral | {"repetition_penalty": 1}
    advice = {
        "template": "Start SGLang without --chat-template.",
        "tokenizer": "Start SGLang with --tokenizer-path set to the reference.",
        "sampling": "Start SGLang with --sampling-defaults openai, and without --preferred-sampling-params.",
        "stopping": "Start SGLang without --preferred-sampling-params, and check eos_token_id in its model's configs.",
        "truncation": "Start SGLang without --allow-auto-truncate.",
        "cache-type": "Start SGLang without --kv-cache-dtype.",
        "rope": "Start SGLang without --json-model-override-args. If it has none, run `harness fix` on its checkpoint.",
        "parser": "Start SGLang with the --tool-call-parser and --reasoning-parser of this model.",
        "adapter": "Start SGLang with --lora-paths, and ask for the adapter by its name.",
        "cache": "Start SGLang with --disable-radix-cache.",
    }

    def __init__(self, connection: Connection, listed: Mapping[str, Any], *, allow_reload: bool = False) -> None:
        expect_owner(listed, "sglang")
        super().__init__(connection, listed, allow_reload=allow_reload)
        try:
            self._settings = connection.get("/server_info")
        except Refused:
            self._settings = connection.get("/get_server_info")  # before 0.5.6

    def describe(self, golden: Golden) -> Description:
        settings, described = self._settings, super().describe(golden)
        precision = replace(described.precision, assumed="SGLang was started with --dtype auto")
        if settings["dtype"] != "auto":
            precision = ServedPrecision(dtype=parse_dtype(settings["dtype"]))
        if name := settings.get("quantization"):
            bits = next((bits for kind, bits in _BITS.items() if kind in name), _FEWEST_BITS)
            precision = replace(precision, bits=bits, name=name)
        preferred = settings.get("preferred_sampling_params") or {}
        preferred = json.loads(preferred) if isinstance(preferred, str) else preferred
        # It keeps a few tokens of the model's length for itself.
        room, context = as_count(settings.get("max_req_len")), described.context
        return replace(
            described,
            package="sglang",
            version=str(settings.get("version", "")),
            precision=precision,
            context=min(filter(None, (room and room + 1, context)), default=None),
            most_new_tokens=as_count(preferred.get("max_new_tokens")),
            ignores_end=bool(preferred.get("ignore_eos")),
            cuts=bool(settings.get("allow_auto_truncate")),
            sampling={key: value for key, value in preferred.items() if isinstance(value, int | float)},
        )

    def named_weights(self) -> NamedWeights | None:
        """With a `quantization` it may round the weights itself, as it loads them."""
        path, changes = (
            self._settings.get("model_path"),
            self._settings.get("quantization") or self.listed.get("parent"),
        )
        return NamedWeights(path) if isinstance(path, str) and not changes else None

    def complete(self, prompt: Prompt, tokens: int, *, neutral: bool = True) -> Answer:
        reply, seconds = self.timed("/generate", self._generating(prompt, tokens, neutral))
        meta = reply["meta_info"]
        if (ending := meta["finish_reason"])["type"] == "abort":
            raise Refused(400, f"it gives up: {as_string(ending.get('message', ''))[:200]}")
        answer = Answer(
            text=as_string(reply["text"]),
            steps=_steps(meta.get("output_token_logprobs", []), meta.get("output_top_logprobs", [])),
            asked=tokens,
            generated=as_count(meta["completion_tokens"]),
            prompt_tokens=as_count(meta["prompt_tokens"]),
            stopped=ending["type"] != "length",
            cached=as_count(meta.get("cached_tokens")),
            seconds=seconds,
        )
        return aligned(answer)

    def forced(self, prompt: list[int], target: list[int]) -> list[Step]:
        body = self._generating(prompt + target, 1, True) | {"logprob_start_len": len(prompt) - 1}
        meta = self.connection.post("/generate", body)["meta_info"]
        return _steps(meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:])

    def tokenize(self, text: str) -> list[int]:
        return list(map(int, self.connection.post("/tokenize", {"model": self.model, "prompt": text})["tokens"]))

    def choose(self, listed: Mapping[str, Any]) -> None:
        """Asked for an adapter by its listed name alone, it would answer with the base model."""
        super().choose(listed)
        self.added = {key: x for key, x in self.added.items() if key != "lora_path"}
        if parent := listed.get("parent"):
            self.model, self.added = f"{parent}:{listed['id']}", self.added | {"lora_path": listed["id"]}

    def with_an_empty_cache(self) -> Self:
        return self.adding(extra_key=secrets.token_hex(16))

    def render(self, conversation: Conversation) -> Rendered:
        body = {"model": self.model, "messages": conversation.messages} | conversation.options
        ids = self.connection.post("/tokenize", body)["tokens"]
        body = {"model": self.model, "tokens": ids, "skip_special_tokens": False}
        return Rendered(as_string(self.connection.post("/detokenize", body)["text"]), list(map(int, ids)))

    def _generating(self, prompt: Prompt, tokens: int, neutral: bool) -> dict[str, Any]:
        """A temperature of 0 takes the best token, and leaves the log-probabilities as they are."""
        sampling = {"max_new_tokens": tokens, "temperature": 0} | (self.neutral if neutral else {})
        listing = {"return_logprob": True, "top_logprobs_num": self.top} if self.top else {}
        return (
            {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": sampling}
            | listing
            | self.added
        )


def _steps(chosen: Sequence[Any], tops: Sequence[Any]) -> list[Step]:
    return [
        step_of(int(own[1]), own[0], [(int(each[1]), each[0]) for each in top])
        for own, top in zip(chosen, tops, strict=True)
    ]
