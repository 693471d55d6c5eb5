"""Decoders and encoder-decoders: the reference's greedy output."""

from collections.abc import Sequence
from dataclasses import replace

from harness.backends.batches import batches
from harness.backends.client import BackendClient
from harness.golden.golden import Input
from harness.protocol import Search
from harness.reference import architecture
from harness.reference.recording.common import Recording
from harness.support.errors import HarnessError
from harness.tokenizer import tokenizing


class TextRecording(Recording):
    def set_up(self) -> None:
        given, target = self._given, self._given.target_language
        if self._config.is_encoder_decoder:
            self.start_id = architecture.start_id(self._declared, self._config)
            forced = getattr(self._declared, "forced_bos_token_id", None)
            self.prefix = [] if forced is None else [forced]
        elif target or given.source_language:
            raise HarnessError("Only translation and speech models take languages. Remove them.")
        if target and self._seeded:
            self.prefix = self.source.draw(target, 1)
        elif target and not tokenizing.names_target_in_source(self.tokenizer, target):
            self.prefix = [tokenizing.language_id(self.tokenizer, target)]
            if tokenizing.starts_from_the_language(self.tokenizer):
                self.start_id = self.prefix.pop()
        self.prompts = self._text(new_tokens=given.max_new_tokens + len(self.prefix))

    def inputs(self, client: BackendClient) -> list[Input]:
        long, self.unreached = self.source.long(
            self._given.long_cap, reach=self._given.reaches_cap, spare=len(self.prefix)
        )
        return with_greedy_targets(client, self.prompts, self._given.max_new_tokens) + self.source.random() + long

    def width(self, outputs: int, inputs: list[Input]) -> int:
        """Rows past the tokenizer's last token are padding, which engines trim or extend as they like."""
        return min(outputs, max([len(self.vocabulary), *(max(item.target) + 1 for item in inputs)]))


def with_greedy_targets(client: BackendClient, items: Sequence[Input], tokens: int) -> list[Input]:
    """The inputs, each with the reference's greedy output as its target."""
    continued = []
    for batch in batches(items, 1):  # generating keeps one position's logits at a time
        client.tick()
        generated = client.backend.generate([item.prompt for item in batch], Search(max_new_tokens=tokens))
        continued += [replace(item, target=list(each.tokens)) for item, each in zip(batch, generated, strict=True)]
    return continued
