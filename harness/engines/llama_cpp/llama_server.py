"""llama-server's dialect."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any, Self
from urllib.parse import quote

from harness.core.finding import Verdict
from harness.core.inputs import Conversation
from harness.golden.golden import Golden
from harness.instances.server.answers import Answer, Description, NamedWeights, Recipe, Rendered, ServedPrecision, Token
from harness.instances.server.connection import Connection, InternalError, Refused, ServerFault
from harness.instances.server.dialect import Dialect, Prompt, aligned, expect_owner, would_reload
from harness.instances.server.replies import as_count, as_string
from harness.support.spelling import quoted, some_of

SAMPLING = {"repeat_penalty": "repetition_penalty"} | {x: x for x in ("temperature", "top_k", "top_p", "min_p")}
SAMPLING |= {x: x for x in ("presence_penalty", "frequency_penalty", "dry_multiplier")}
TYPE_NAME = re.compile(r"(?<![A-Z0-9])(I?Q\d(_[0-9A-Z]{1,3}(?![A-Z0-9]))*|MXFP4|BF16|F16|F32)(?![A-Z0-9])")
_OVERRIDES = {"logit_bias": "a logit bias", "stop": "a stop string", "grammar": "a grammar"}
_OWNER = "llamacpp"
_MOST_STOPS = 32
_KNOWN_BY_ITS_TEXT = re.compile(r"|_?<.*>|\[.*\]")  # llama.cpp stops at such markers with any file
_Q8_BITS = 8.5
_SCALE_BITS = 0.5  # what a block's scale adds to each weight


class LlamaServer(Dialect):
    title = "llama-server"
    takes_ids = completes_natively = tells_its_limit = takes_template_options = True
    image_marker = re.compile(r"<__media_\w*>")
    _is_cold = False  # its next completion is not to use the cache
    neutral = Dialect.neutral | {"repeat_penalty": 1, "dry_multiplier": 0}
    advice = {
        "template": "Start llama-server with --jinja, and without --chat-template. "
        "If you already do, run `harness fix` on its file.",
        "tokenizer": "Start llama-server without --override-kv. If you already do, run `harness fix` on its file.",
        "start": "Set tokenizer.ggml.add_bos_token in the file as the reference has it, and start llama-server with "
        "--jinja, without --override-kv, and with the file's own template.",
        "sampling": "Start llama-server without --repeat-penalty, --presence-penalty, --frequency-penalty, "
        "--dry-multiplier, --logit-bias, --grammar and --reverse-prompt.",
        "stopping": "Start llama-server without --ignore-eos, --n-predict, --reverse-prompt and --override-kv.",
        "truncation": "Start llama-server with a larger --ctx-size, or with --no-context-shift.",
        "cache-type": "Start llama-server without --cache-type-k and --cache-type-v.",
        "rope": "Start llama-server without its --rope options. If it has none, run `harness fix` on its file.",
        "epsilon": "Start llama-server without --override-kv. If it has none, run `harness fix` on its file.",
        "adapter": "Start llama-server with --lora, and without --lora-init-without-apply.",
        "parser": "Start llama-server with --jinja, and without --skip-chat-parsing. If you already do, the fault is "
        "this build's: try another release or a template in another style of tool call, or declare an `xfail` with "
        "this probe.",
        "adapters": "Have each request name its adapters in `lora`, also one that wants the base, with a scale of 0.",
        "pairs": "With WordPiece it leaves out a pair's last [SEP]. Start llama-server with --override-kv "
        "tokenizer.ggml.add_eos_token=bool:true,tokenizer.ggml.add_sep_token=bool:false.",
        "pooling": "Start llama-server without --pooling. If it has none, run `harness fix` on its file.",
        "long-texts": "Start llama-server with a --batch-size and a --ubatch-size of the model's whole length.",
        "cache": "Start llama-server with --no-cache-prompt.",
    }

    def __init__(self, connection: Connection, listed: Mapping[str, Any], *, allow_reload: bool = False) -> None:
        expect_owner(listed, _OWNER)
        super().__init__(connection, listed, allow_reload=allow_reload)
        is_router = "status" in listed
        if is_router:
            self._load()
        self._keeps_loaded_models = is_router and not allow_reload
        self._query = f"model={quote(self.model)}" + ("&autoload=false" if self._keeps_loaded_models else "")
        try:
            self._settings = connection.get(f"/props?{self._query}")
        except (Refused, InternalError) as refusal:
            if self._keeps_loaded_models:  # as any other server, it would be asked without autoload=false
                raise would_reload(f"is a router, and a request could make it evict a model: {refusal}") from None
            raise

    def send(self, path: str, body: dict[str, Any]) -> list[Any]:
        """A router would load the model again if a client's request had evicted it meanwhile."""
        if not self._keeps_loaded_models:
            return super().send(path, body)
        try:
            return super().send(f"{path}?autoload=false", body)
        except (Refused, ServerFault):
            status = self._statuses().get(self.model, {})
            if status.get("value") in ("unloaded", "loading") and not status.get("failed"):
                raise would_reload(
                    f"has unloaded {quoted(self.model)} during the check. Loading it again could evict another model"
                ) from None
            raise

    def describe(self, golden: Golden) -> Description:
        described, defaults = super().describe(golden), self._settings["default_generation_settings"]
        return replace(
            self._with_its_endings(described, golden) if self.generates else described,
            template=str(self._settings.get("chat_template", "")),
            package="llama-server",
            version=str(self._settings.get("build_info", "")),
            precision=self._precision(golden) if self.listed.get("meta") else described.precision,
            weight_bytes=as_count((self.listed.get("meta") or {}).get("size")),
            context=as_count(defaults["n_ctx"]),
            overrides=self._overrides() if self.generates else [],
            takes_images=(self._settings.get("modalities") or {}).get("vision"),
            ignores_end=bool(defaults["params"].get("ignore_eos")),
            sampling={ours: float(defaults["params"][x]) for x, ours in SAMPLING.items() if x in defaults["params"]},
        )

    def named_weights(self) -> NamedWeights | None:
        path, size = self._settings.get("model_path"), as_count((self.listed.get("meta") or {}).get("size"))
        if "lora" in self.listed:
            return None
        with contextlib.suppress(Refused):
            if any(adapter.get("scale") for adapter in self.connection.get(f"/lora-adapters?{self._query}")):
                return None
        return NamedWeights(path, size) if isinstance(path, str) else None

    def complete(self, prompt: Prompt, tokens: int, *, neutral: bool = True) -> Answer:
        body = self._body(tokens, neutral) | {"prompt": prompt, "n_predict": tokens, "n_probs": self.top}
        body, self._is_cold = body | ({"cache_prompt": False} if self._is_cold else {}), False
        reply, seconds = self.timed("/completion", body | {"post_sampling_probs": False})
        answer = Answer(
            text=as_string(reply["content"]),
            steps=self.steps_of(reply.get("completion_probabilities") or []),
            asked=tokens,
            generated=as_count(reply["tokens_predicted"]),
            prompt_tokens=as_count(reply["tokens_evaluated"]),
            stopped=reply["stop_type"] != "limit",
            cached=as_count(reply["timings"].get("cache_n")),
            seconds=seconds,
        )
        # It lists the EOS token, so one step too few is that of a part of a character.
        return aligned(answer) if len(answer.steps) == answer.generated else replace(answer, steps=[])

    def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "content": text, "add_special": True}
        return list(map(int, self.send("/tokenize", body)[0]["tokens"]))

    @classmethod
    def unlisted_adapters(cls, connection: Connection, listed: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Each is known by the name of its file. A router would load a model to answer."""
        if listed.get("owned_by") != _OWNER or "status" in listed:
            return []
        with contextlib.suppress(Refused, ServerFault, LookupError, TypeError):  # a gateway may hide the route
            return [
                {
                    **listed,
                    "id": PurePath(x["path"]).stem,
                    "aliases": [x["path"]],
                    "parent": listed["id"],
                    "lora": x["id"],
                }
                for x in connection.get("/lora-adapters")
            ]
        return []

    def choose(self, listed: Mapping[str, Any]) -> None:
        """Under its own name, the model has those adapters applied that the server was started with."""
        self.listed, self._is_cold, self.model = listed, False, str(listed.get("parent") or listed["id"])
        self.added = {key: x for key, x in self.added.items() if key != "lora"}
        self.added |= {"lora": [{"id": listed["lora"], "scale": 1}]} if "lora" in listed else {}

    def with_an_empty_cache(self) -> Self:
        """It has no salt. Its first request fills a slot anew, and those that follow find that slot."""
        other = self.adding()
        other._is_cold = True
        return other

    def render(self, conversation: Conversation) -> Rendered:
        body = {"model": self.model, "messages": conversation.messages} | conversation.options
        text = as_string(self.send("/apply-template", body)[0]["prompt"])
        return Rendered(text, self.tokenize(text))

    def token(self, listed: Mapping[str, Any]) -> Token:
        return int(listed["id"])

    def _with_its_endings(self, described: Description, golden: Golden) -> Description:
        """Adds the tokens at which it stops, and its default limit. /props has neither.

        Under an empty grammar it can only end, so the tokens that it rates are those that end an answer.
        """
        body = {"model": self.model, "prompt": "a", "grammar": 'root ::= ""', "ignore_eos": False, "logit_bias": []}
        body |= {"samplers": ["temperature"], "temperature": 100, "n_probs": _MOST_STOPS, "post_sampling_probs": True}
        if not self._settings.get("eos_token") or self._settings["default_generation_settings"]["params"].get(
            "ignore_eos"
        ):
            return described
        with contextlib.suppress(Refused, InternalError, LookupError):
            reply = self.send("/completion", body)[0]
            stops = [x for x in reply["completion_probabilities"][0]["top_probs"] if x["prob"]]
            # Where its first draw happened to be an end, it has not applied the grammar to the others.
            stops = [x for x in stops if x["id"] not in golden.facts.end_ids] if len(stops) < _MOST_STOPS else []
            words = [as_string(x["token"]) for x in stops if not _KNOWN_BY_ITS_TEXT.fullmatch(x["token"])]
            return replace(
                described, stop_words=words, most_new_tokens=limit_in(reply["generation_settings"]["n_predict"])
            )
        return described

    def _overrides(self) -> list[str]:
        """/props leaves these out. An answer has the settings that it was made with."""
        with contextlib.suppress(Refused, InternalError):
            used = self.send("/completion", self._body(1, False) | {"prompt": "a", "n_predict": 1})[0]
            settings = used.get("generation_settings") or {}
            return [
                name
                for key, name in _OVERRIDES.items()
                if settings.get(key) and not (key == "logit_bias" and settings.get("ignore_eos"))
            ]
        return []

    def _load(self) -> None:
        """Has a router load the model. It evicts a model once it has --models-max of them, and does not show that."""
        running = {name: x["value"] for name, x in self._statuses().items() if x["value"] != "unloaded"}
        if running and self.model not in running and not self.allow_reload:
            raise would_reload(
                f"has {some_of([quoted(name[:80]) for name in running])} loaded, "
                f"which loading {quoted(self.model)} could evict",
                "Load it yourself",
            )
        if running.get(self.model) in (None, "loading"):
            try:
                self.connection.post("/tokenize", {"model": self.model, "content": ""})  # it waits for the model
            except Refused as refusal:
                raise ServerFault(Verdict.SKIP, f"does not load {quoted(self.model)}: {refusal}") from None

    def _statuses(self) -> dict[str, Mapping[str, Any]]:
        return {as_string(x["id"]): x["status"] for x in self.connection.get("/v1/models")["data"]}

    def _precision(self, golden: Golden) -> ServedPrecision:
        """It tells only the size of the weights. Even with float32 ones, its cache is in float16."""
        meta, named = (
            self.listed["meta"],
            TYPE_NAME.search(str(self._settings.get("model_path", "")).upper().rpartition("/")[2]),
        )
        bits, name = 8 * meta["size"] / meta["n_params"], named[0] if named else ""
        if bits > 24:
            return ServedPrecision(dtype="float16", name="F32", recipe=recipe_for("F32"))
        if bits > 15:
            if name in ("F16", "BF16"):
                dtype = "float16" if name == "F16" else "bfloat16"
                return ServedPrecision(dtype=dtype, name=name, recipe=recipe_for(name))
            return ServedPrecision(dtype="bfloat16", assumed="llama-server does not say which 16-bit type its file has")
        # Embeddings are kept finer than the layers, and can be most of a small model.
        is_tied = not golden.declared or all(golden.declared.values("tie_word_embeddings"))
        embeddings = min(meta["n_vocab"] * meta["n_embd"] * (1 if is_tied else 2), 0.9 * meta["n_params"])
        of_layers = (8 * meta["size"] - _Q8_BITS * embeddings) / (meta["n_params"] - embeddings)
        # That is a lower bound, which the file's name can raise as far as its size allows.
        stated = min(int(digit[1]), bits - _SCALE_BITS) if (digit := re.search(r"Q(\d)", name)) else 0
        bits = min(max(max(of_layers, bits / 2) - _SCALE_BITS, stated), 8)
        assumed = "llama-server tells only the size of its weights"
        return ServedPrecision(dtype="float16", bits=bits, name=name, assumed=assumed, recipe=recipe_for(name))


def limit_in(setting: Any) -> int | None:
    """A negative number of tokens stands for no limit."""
    return int(setting) if int(setting) >= 0 else None


def recipe_for(type_name: str) -> Recipe | None:
    return Recipe("llama.cpp", {"quantization": type_name}) if TYPE_NAME.fullmatch(type_name) else None
