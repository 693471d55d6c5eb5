"""Encoders: hidden states for each token, and the pooled output where the checkpoint has a pooler."""

from dataclasses import replace

from harness.probes.client import BackendClient
from harness.reference.recording.common import Recording
from harness.reference.recording.inputs import RANDOM_PROMPTS
from harness.tokenizer import tokenizing
from harness.trace.golden import Input
from harness.wire.jobs import Prompt

# An input has one pooled output, so its noise needs more inputs than the other probes have.
POOLED_PROMPTS = 24


class EncoderRecording(Recording):
    takes_pairs = True

    def set_up(self) -> None:
        self._prompts = list(map(self._with_token_types, self._text(new_tokens=0), self._given.prompts))

    def _with_token_types(self, item: Input, prompt: Prompt) -> Input:
        if not isinstance(prompt, dict) or getattr(self._config, "type_vocab_size", 1) < 2:
            return item
        if self._given.seeded:
            return replace(item, token_types=[int(x >= len(prompt["text"].split())) for x in range(len(item.prompt))])
        return replace(item, token_types=tokenizing.token_types(self.tokenizer, prompt))

    def inputs(self, client: BackendClient) -> list[Input]:
        random = [self._drawn(f"random {n}", "random", length) for n, length in enumerate(RANDOM_PROMPTS, 1)]
        long, self.unreached = self._source.long(self._given.long_cap)
        items = [*self._prompts, *random, *(self._drawn(x.name, "long", len(x.prompt)) for x in long)]
        states = [replace(item, kind="states", target=item.prompt) for item in items]
        if client.backend.encode([client.request(states[0])])[0].pooled is None:
            return states
        pooled = [*self._prompts, *(self._drawn(f"short {n}", "", 2 + n % 8) for n in range(1, POOLED_PROMPTS + 1))]
        return states + [
            replace(x, name=f"{x.name}, pooled", group="pooled", kind="pooled", target=x.prompt[:1]) for x in pooled
        ]

    def _drawn(self, name: str, group: str, length: int) -> Input:
        """The second half is the second sentence of a pair, where the model knows of pairs."""
        prompt = self._source.draw(f"{name}/prompt", min(length, self._source.longest or length))
        paired = getattr(self._config, "type_vocab_size", 1) > 1
        types = [int(2 * index >= len(prompt)) for index in range(len(prompt))] if paired else []
        return Input(name=name, group=group, prompt=prompt, token_types=types)
