"""Ollama's dialect."""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from harness.checks.serving.texts import RequestTexts, texts_in
from harness.core.inputs import Conversation
from harness.engines.llama_cpp.file import FLOAT_TYPES
from harness.engines.llama_cpp.llama_server import SAMPLING, limit_in, recipe_for
from harness.engines.llama_cpp.ollama_runner import RunnerGuard, parameters_of
from harness.golden.golden import Golden
from harness.instances.server.answers import (
    UNKNOWN_TYPE,
    Answer,
    Description,
    Encoded,
    Messages,
    NamedWeights,
    Rendered,
    Reply,
    ServedPrecision,
)
from harness.instances.server.connection import Connection, Refused, ServerFault
from harness.instances.server.dialect import Dialect, Prompt, aligned, would_reload
from harness.instances.server.replies import OF_REASONING, as_count, as_string, reply_of
from harness.tokenizer.conversations import for_a_template

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # its repeat penalty has differed between releases
_DEFAULT_OWNER = "library"  # in /v1/models, of a model whose name has no namespace
_FEWEST_BITS = 2
_AGAIN = "to its Modelfile, and run `ollama create` again"
_MAYBE_A_CLIENTS = " It was already loaded with this context. If a client chose that, unload it and check it again."


class Ollama(Dialect):
    title = "Ollama"
    completes_natively, tells_its_limit = True, True
    neutral = Dialect.neutral | {"repeat_penalty": 1}

    def __init__(self, connection: Connection, listed: Mapping[str, Any], *, allow_reload: bool = False) -> None:
        super().__init__(connection, listed, allow_reload=allow_reload)
        try:
            self._version = as_string(connection.get("/api/version")["version"])
            self._shown = connection.post("/api/show", {"model": self.model})
            self._keys = dict(self._shown["model_info"])
        except (Refused, ServerFault, LookupError, TypeError) as error:  # other servers answer these routes in any way
            if listed.get("owned_by") == _DEFAULT_OWNER and not allow_reload:
                raise would_reload(
                    "lists its models as Ollama does, but /api/version or /api/show does not answer, so a request "
                    "could reload or evict a model unnoticed",
                    "Give the URL of Ollama itself",
                ) from error
            raise Refused(404, "it is another kind of server") from error
        is_guarded = not (allow_reload or self._shown.get("remote_host"))  # a cloud model has no runner here
        self._guard = RunnerGuard(connection, self.model, self._shown, self._version) if is_guarded else None
        self._is_settled = False

    def settle(self) -> None:
        """On an idle server this waits for `describe`, so that connecting alone loads nothing.

        A later connection could not always tell a runner that we loaded from a client's, and would have to stop.
        """
        completes = "completion" in self._shown.get("capabilities", ["completion"])
        if not self._guard or self._guard.is_loaded or not completes:
            super().settle()
            self._is_settled = True

    def describe(self, golden: Golden) -> Description:
        if not self._is_settled:
            super().settle()
            self._is_settled = True
        given, described = parameters_of(self._shown), super().describe(golden)
        return replace(
            described,
            package="ollama",
            version=self._version,
            precision=self._precision() if self._shown.get("tensors") else described.precision,
            context=self._context(),
            default_context=self._guard.overridden_context if self._guard else None,
            stored=sorted({FLOAT_TYPES.get(x["type"], str(x["type"])) for x in self._shown.get("tensors") or ()}),
            cuts=True,
            most_new_tokens=limit_in(given.get("num_predict", -1)),
            takes_images="vision" in self._shown.get("capabilities", ()),
            sampling=_DEFAULTS | {ours: float(given[x]) for x, ours in SAMPLING.items() if x in given},
            advice=self._advice(golden),
        )

    def named_weights(self) -> NamedWeights | None:
        modelfile = str(self._shown.get("modelfile", ""))
        found = re.search(r"^FROM (.+)$", modelfile, re.M)
        return NamedWeights(found[1]) if found and not re.search(r"^ADAPTER ", modelfile, re.M) else None

    def complete(self, prompt: Prompt, tokens: int, *, neutral: bool = True) -> Answer:
        return self._generate("/api/generate", {"prompt": prompt, "raw": True}, tokens, neutral)

    def chat(self, messages: Messages, tokens: int) -> Answer:
        """OpenAI's route cannot switch the repeat penalty off."""
        return self._generate("/api/chat", {"messages": messages}, tokens, True)

    def render(self, conversation: Conversation) -> Rendered:
        body = {"model": self.model, "stream": False, "_debug_render_only": True} | _natively(conversation)
        reply = self.send("/api/chat", body | {"options": {"num_predict": 1}})[0]  # this takes a runner too
        return Rendered(as_string(reply["_debug_info"]["rendered_template"]) if "_debug_info" in reply else None)

    def reply(
        self, request: Conversation | str, tokens: int, *, streamed: bool, neutral: bool = True, listed: bool = False
    ) -> Reply:
        """OpenAI's routes cannot carry `num_ctx`, and give a text to the template. There Ollama's own stand in."""
        if isinstance(request, Conversation) and not (self._guard and self._guard.num_ctx):
            return super().reply(request, tokens, streamed=streamed, neutral=neutral, listed=listed)
        options = {"num_predict": tokens, "temperature": 0} | (self.neutral if neutral else {})
        body = {"model": self.model, "stream": streamed, "options": options, "logprobs": listed}
        if isinstance(request, str):
            parts = self.send("/api/generate", body | {"prompt": request, "raw": True})
        else:
            parts = self.send("/api/chat", body | _natively(request))
        return reply_of(list(map(_as_an_event, parts)), self.connection)

    def embed(self, texts: Sequence[str]) -> Encoded:
        if not (self._guard and self._guard.num_ctx):
            return super().embed(texts)
        body = {"model": self.model, "input": list(texts), "stream": False, "options": {}}
        reply = self.send("/api/embed", body)[0]
        return Encoded(reply["embeddings"], as_count(reply.get("prompt_eval_count")))

    def send(self, path: str, body: dict[str, Any]) -> list[Any]:
        fields, options = self._guard.before_request() if self._guard else ({}, {})
        if not path.startswith("/api/"):
            return super().send(path, body)
        body = body | fields | {"options": body["options"] | options}
        parts = self.connection.lines(path, body) if body["stream"] else super().send(path, body)
        if self._guard:
            self._guard.after_request(parts[-1])
        return parts

    def _context(self) -> int | None:
        if self._guard:
            return self._guard.context
        with contextlib.suppress(Refused):
            loaded = [x for x in self.connection.get("/api/ps")["models"] if x["name"] == self.model]
            return as_count(loaded[0].get("context_length")) if loaded else None
        return None

    def _generate(self, path: str, request: dict[str, Any], tokens: int, neutral: bool) -> Answer:
        options = {"num_predict": tokens, "temperature": 0} | (self.neutral if neutral else {})
        listing = {"logprobs": True, "top_logprobs": self.top} if self.top else {}
        reply, seconds = self.timed(
            path, {"model": self.model, "stream": False, "options": options} | request | listing
        )
        message = reply.get("message") or {"content": reply["response"], "thinking": reply.get("thinking")}
        answer = Answer(
            text=None if message.get("thinking") or message.get("tool_calls") else as_string(message["content"]),
            steps=self.steps_of(reply.get("logprobs") or []),
            asked=tokens,
            generated=as_count(reply.get("eval_count")),
            prompt_tokens=as_count(reply.get("prompt_eval_count")),
            stopped=reply.get("done_reason") != "length",
            seconds=seconds,
        )
        return aligned(answer)

    def _precision(self) -> ServedPrecision:
        sizes: dict[str, int] = {}
        for tensor in (x for x in self._shown["tensors"] if len(x["shape"]) > 1):
            sizes[tensor["type"]] = sizes.get(tensor["type"], 0) + math.prod(tensor["shape"])
        quantized = {kind: int(found[1]) for kind in sizes if (found := re.search(r"(?:Q|FP)(\d)", kind))}
        name, assumed = str(self._shown["details"]["quantization_level"]), ""
        if UNKNOWN_TYPE in sizes:  # before 0.30 it has no names for the IQ types
            quantized[UNKNOWN_TYPE] = int(named[1]) if (named := re.search(r"Q(\d)", name)) else _FEWEST_BITS
            assumed = "Ollama does not name the type of some tensors"
        dtype = "bfloat16" if "BF16" in sizes else "float16"
        if not quantized:
            name = max(sizes, key=sizes.__getitem__)
            return ServedPrecision(dtype=dtype, name=name, recipe=recipe_for(name))
        # Each bit less gives four times the variance.
        variance = sum(sizes[x] * 4.0**-bits for x, bits in quantized.items()) / sum(sizes[x] for x in quantized)
        bits = -math.log(variance, 4)
        return ServedPrecision(dtype=dtype, bits=bits, name=name, assumed=assumed, recipe=recipe_for(name))

    def _advice(self, golden: Golden) -> dict[str, str]:
        texts, name = texts_in(golden), self._keys.get("tokenizer.ggml.pre")
        penalty = golden.declared.generation.get("repetition_penalty", 1)
        convert = (
            "Convert the model with llama.cpp's convert_hf_to_gguf.py, and name that file after FROM in the Modelfile."
        )
        template = _go_template(texts)
        return {
            "tokenizer": f"Its pre-tokenizer is `{name}`, as Ollama sets it when it imports safetensors. {convert}"
            if name == "default"
            else convert,
            "start": "Take the BOS token out of the Modelfile's TEMPLATE: Ollama adds it where the file says so.",
            "template": f'Add this line {_AGAIN}. It does not support tool calls: TEMPLATE """{template}"""'
            if template
            else f"Add a TEMPLATE that writes what the reference's does {_AGAIN}.",
            "sampling": f"Add `PARAMETER repeat_penalty {penalty:g}` {_AGAIN}. Remove any other penalty.",
            "stopping": "Remove each `PARAMETER stop` from its Modelfile that is not one of the model's EOS tokens, "
            "and `PARAMETER num_predict`.",
            "truncation": f"Add `PARAMETER num_ctx {texts.longest or 'N'}` {_AGAIN}."
            + (_MAYBE_A_CLIENTS if self._guard and self._guard.may_be_a_clients_context else ""),
            "cache-type": "Start Ollama without OLLAMA_KV_CACHE_TYPE.",
            "rope": "Run `harness fix` on the file that its Modelfile names after FROM.",
            "adapter": f"Add an ADAPTER line {_AGAIN}.",
        }


def _natively(conversation: Conversation) -> dict[str, Any]:
    """A request to OpenAI's chat route, as Ollama's own takes it."""
    messages, _ = for_a_template(conversation)
    options, form = conversation.options, conversation.options.get("response_format", {})
    schema = form.get("json_schema", {}).get("schema") or ("json" if form.get("type") == "json_object" else None)
    given = {"tools": options.get("tools"), "format": schema, "think": options.get("reasoning_effort")}
    return {"messages": messages} | {key: value for key, value in given.items() if value}


def _as_an_event(part: Mapping[str, Any]) -> dict[str, Any]:
    """A part of an answer on Ollama's own routes, in the form of OpenAI's. It sends each call whole."""
    message = part.get("message") or {"content": part.get("response"), "thinking": part.get("thinking")}
    calls = [
        {
            "index": id(call),
            "id": "call",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])},
        }
        for call in message.get("tool_calls") or ()
    ]
    delta = {"content": message.get("content"), OF_REASONING[0]: message.get("thinking"), "tool_calls": calls}
    choice = {"delta": delta, "finish_reason": part.get("done_reason"), "logprobs": {"content": part.get("logprobs")}}
    usage = {"prompt_tokens": part.get("prompt_eval_count", 0), "completion_tokens": part.get("eval_count")}
    return {"choices": [choice], "usage": usage}


def _go_template(texts: RequestTexts) -> str:
    """A template in Go's language, from what the reference's wrote between the messages of three conversations."""
    by_roles = {"".join(x["role"][0] for x in chat.messages): chat for chat in reversed(texts.chats)}
    if not {"u", "su", "uau"} <= by_roles.keys() or by_roles["u"].another_day:
        return ""
    start = texts.start_token if texts.adds_start else ""
    (opening, answering), (system, after_system, _), (_, answered, after_answer, _) = (
        _between(by_roles[roles].today.text.removeprefix(start), by_roles[roles].messages)
        for roles in ("u", "su", "uau")
    )
    return (
        '{{ range $i, $m := .Messages }}{{ if eq .Role "system" }}'
        + system
        + "{{ .Content }}"
        + after_system
        + '{{ else if eq .Role "user" }}{{ if eq $i 0 }}'
        + opening
        + "{{ end }}{{ .Content }}"
        + (
            answering
            if answering == answered
            else "{{ if eq (len (slice $.Messages $i)) 1 }}" + answering + "{{ else }}" + answered + "{{ end }}"
        )
        + "{{ else }}{{ .Content }}"
        + after_answer
        + "{{ end }}{{ end }}"
    )


def _between(text: str, messages: Sequence[Mapping[str, str]]) -> list[str]:
    """The text before, between and after the messages' contents, each as an action that prints it."""
    parts = []
    for message in messages:
        before, _, text = text.partition(message["content"])
        parts.append(before)
    return ["{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in (*parts, text)]
