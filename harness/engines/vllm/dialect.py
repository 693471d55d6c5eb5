"""vLLM's dialect."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from harness.core.finding import Verdict
from harness.core.inputs import Conversation
from harness.golden.golden import Golden
from harness.instances.server.answers import Description, NamedWeights, Rendered, Step, Token
from harness.instances.server.connection import Connection, Refused, ServerFault
from harness.instances.server.dialect import COMPLETIONS, Dialect, expect_owner, step_of
from harness.instances.server.replies import as_string


class Vllm(Dialect):
    title = "vLLM"
    takes_ids = takes_template_options = True
    most_forced = 256  # `prompt_logprobs` on a longer input can run the engine out of GPU memory, which ends it
    neutral = Dialect.neutral | {"repetition_penalty": 1}
    advice = {
        "template": "Start vLLM without --chat-template, and without --default-chat-template-kwargs.",
        "tokenizer": "Start vLLM with --tokenizer set to the reference.",
        "sampling": "Take the penalty out of generation_config.json, or start vLLM with --generation-config vllm.",
        "cache-type": "Start vLLM without --kv-cache-dtype.",
        "rope": "Start vLLM without --hf-overrides. If it has none, run `harness fix` on its checkpoint.",
        "adapter": "Start vLLM with --enable-lora and --lora-modules, and ask for the adapter by its name.",
        "parser": "Start vLLM with --enable-auto-tool-choice, and with the --tool-call-parser and --reasoning-parser "
        "of this model.",
        "cache": "Start vLLM with --no-enable-prefix-caching.",
    }

    def __init__(self, connection: Connection, listed: Mapping[str, Any], *, allow_reload: bool = False) -> None:
        expect_owner(listed, "vllm")
        super().__init__(connection, listed, allow_reload=allow_reload)
        self._version = as_string(connection.get("/version")["version"])
        if self._is_sleeping():
            # It would keep our requests in its queue, and run them when its owner wakes it.
            raise ServerFault(Verdict.SKIP, "is asleep or paused, and a check does not wake it. Wake it up first")

    def describe(self, golden: Golden) -> Description:
        return replace(super().describe(golden), package="vllm", version=self._version, cuts=False)

    def named_weights(self) -> NamedWeights | None:
        root = self.listed.get("root")
        return NamedWeights(root) if isinstance(root, str) and not self.listed.get("parent") else None

    def forced(self, prompt: list[int], target: list[int]) -> list[Step]:
        body = self._body(1, True) | {"prompt": prompt + target, "prompt_logprobs": self.top}
        rows = self.connection.post(COMPLETIONS, body)["choices"][0]["prompt_logprobs"][len(prompt) :]
        return [
            step_of(
                token,
                row[str(token)]["logprob"],
                [(int(x), y["logprob"]) for x, y in row.items() if y["rank"] <= self.top],
            )
            for token, row in zip(target, rows, strict=True)
        ]

    def tokenize(self, text: str) -> list[int]:
        return list(map(int, self.connection.post("/tokenize", {"model": self.model, "prompt": text})["tokens"]))

    def with_an_empty_cache(self) -> Self:
        return self.adding(cache_salt=secrets.token_hex(16))

    def render(self, conversation: Conversation) -> Rendered:
        if "reasoning_effort" in conversation.options:
            return Rendered()  # only the chat route gives that to the template
        body = {"model": self.model, "messages": conversation.messages} | conversation.options
        ids = list(map(int, self.connection.post("/tokenize", body)["tokens"]))
        text = self.connection.post("/detokenize", {"model": self.model, "tokens": ids})["prompt"]
        return Rendered(as_string(text), ids)

    def token(self, listed: Mapping[str, Any]) -> Token:
        return int(listed["token"].removeprefix("token_id:"))

    def _is_sleeping(self) -> bool:
        """It has this route only in the development mode that also has /sleep."""
        try:
            return self.connection.get("/is_sleeping")["is_sleeping"] is True
        except (Refused, ServerFault, LookupError, TypeError):  # a gateway answers an unknown route in any way
            return False

    def _body(self, tokens: int, neutral: bool) -> dict[str, Any]:
        return super()._body(tokens, neutral) | {"return_tokens_as_token_ids": True}
