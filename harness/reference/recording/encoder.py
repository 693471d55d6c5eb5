"""Encoders: hidden states for each token, and the outputs of a pooler and a head where there are such."""

from dataclasses import replace
from pathlib import Path

from harness.backends.client import BackendClient
from harness.core.inputs import Prompt
from harness.golden import rankings
from harness.golden.declared import modules_in
from harness.golden.golden import Input
from harness.golden.head import BY_TOKEN, Head
from harness.protocol import Unsupported
from harness.reference import architecture
from harness.reference.head import read_head
from harness.reference.recording.common import Recording
from harness.reference.recording.inputs import RANDOM_PROMPTS
from harness.tokenizer import tokenizing

# An input has one pooled output, so its noise needs more inputs than the other probes have.
POOLED_PROMPTS = 24


class EncoderRecording(Recording):
    takes_pairs = True

    def set_up(self) -> None:
        self.prompts = list(map(self._with_token_types, self._text(new_tokens=0), self._given.prompts))

    def _with_token_types(self, item: Input, prompt: Prompt) -> Input:
        if not isinstance(prompt, dict) or getattr(self._config, "type_vocab_size", 1) < 2:
            return item
        if self._seeded:
            return replace(item, token_types=[int(x >= len(prompt["text"].split())) for x in range(len(item.prompt))])
        return replace(item, token_types=tokenizing.token_types(self.tokenizer, prompt))

    def inputs(self, client: BackendClient) -> list[Input]:
        random = [self._drawn(f"random {n}", "random", length) for n, length in enumerate(RANDOM_PROMPTS, 1)]
        # One pass is cheap, and embedders are given texts of their whole length.
        long, self.unreached = self.source.long(self._given.long_cap, reach=True)
        items = [*self.prompts, *random, *(self._drawn(x.name, "long", len(x.prompt)) for x in long)]
        states = [replace(item, kind="states", target=item.prompt) for item in items]
        short = [self._drawn(f"short {n}", "", 2 + n % 8) for n in range(1, POOLED_PROMPTS + 1)]
        queries = (
            self._queries() if client.facts.head_outputs == 1 and not (self._seeded or self._given.own_prompts) else []
        )
        return states + self._of_its_outputs(client, [*self.prompts, *short], [*items, *short, *queries])

    def _of_its_outputs(self, client: BackendClient, for_pooler: list[Input], for_head: list[Input]) -> list[Input]:
        has_a_pooler = client.backend.encode([client.request(for_pooler[0])])[0].pooled is not None
        heads = _of_kind("head", for_head if client.facts.head_outputs else [])
        if client.facts.head in BY_TOKEN:
            heads = [replace(item, target=item.prompt) for item in heads]
        return _of_kind("pooled", for_pooler if has_a_pooler else []) + heads

    def _queries(self) -> list[Input]:
        """For a reranker. The built-in prompts are no pairs, and would make only one ranking."""
        items = []
        for name, pair in rankings.pairs():
            (ids,) = tokenizing.tokenize(self.tokenizer, [pair], None, None)
            item = Input(name=name, group="", prompt=ids, text=tokenizing.plain_text(pair))
            items += [self._with_token_types(item, pair)] if len(ids) <= (self.source.longest or len(ids)) else []
        return items

    def head(self) -> Head | None:
        try:
            return read_head(self._path, architecture.head_of(self._config))
        except Unsupported:
            return None

    def _drawn(self, name: str, group: str, length: int) -> Input:
        """The second half is the second sentence of a pair, where the model knows of pairs."""
        prompt = self.source.draw(f"{name}/prompt", min(length, self.source.longest or length))
        # sentence-transformers embeds one text at a time, and its exports take no token types.
        takes_pairs = not modules_in(Path(self._path)) or any(item.token_types for item in self.prompts)
        paired = takes_pairs and getattr(self._config, "type_vocab_size", 1) > 1
        types = [int(2 * index >= len(prompt)) for index in range(len(prompt))] if paired else []
        return Input(name=name, group=group, prompt=prompt, token_types=types)


def _of_kind(kind: str, items: list[Input]) -> list[Input]:
    return [replace(x, name=f"{x.name}, {kind}", group=kind, kind=kind, target=x.prompt[:1]) for x in items]
