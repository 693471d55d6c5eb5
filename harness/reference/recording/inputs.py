"""The token ids that a golden is recorded on: the user's text, random ids, and long inputs."""

from dataclasses import replace
from typing import Any

from harness.golden import stream
from harness.golden.golden import Input, LengthLimit
from harness.reference import architecture
from harness.support.errors import HarnessError

# Four rows of 16 give each probe the 64 positions that its noise is pooled over.
RANDOM_PROMPTS = (2, 7, 19, 40)
RANDOM_TARGET = 16
LONG_PROMPT = 128
LONG_TARGET = 64
PAST_LIMIT = 8
LIMIT_TARGET = 32


class InputBuilder:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        self._config, self.longest = config, architecture.max_length(config)
        self._two_sided = architecture.task_of(config) != "decoder"
        special = set(tokenizer.all_special_ids) | set(tokenizer.get_added_vocab().values())
        known = sorted(set(tokenizer.get_vocab().values()))
        self._size = min(architecture.settings(config, "vocab_size"))
        self._ordinary = [token for token in known if token < self._size and token not in special]

    def text(self, texts: list[str], rows: list[list[int]], max_new_tokens: int) -> list[Input]:
        inputs = []
        for number, (text, ids) in enumerate(zip(texts, rows, strict=True), 1):
            needed = max(len(ids), max_new_tokens) if self._two_sided else len(ids) + max_new_tokens
            if ids and max(ids) >= self._size:
                raise HarnessError(
                    f"Prompt {number} has token {max(ids):,}, and the model has {self._size:,} embeddings. "
                    "After adding tokens, call `resize_token_embeddings` and save the model again."
                )
            if not ids:
                raise HarnessError(f"Prompt {number} has no tokens. Remove it.")
            if self.longest and needed > self.longest:
                more = f" and asks for {max_new_tokens} more" if max_new_tokens else ""
                raise HarnessError(
                    f"Prompt {number} has {len(ids):,} tokens{more}, but the model takes {self.longest:,}. Shorten it."
                )
            inputs.append(Input(name=f"prompt {number}", group="text", prompt=ids, text=text))
        return inputs

    def random(self) -> list[Input]:
        room = (self.longest or LONG_PROMPT) - RANDOM_TARGET
        if room < 1:
            raise HarnessError(f"The model takes {self.longest} tokens, too few to probe. Allow it 32 or more.")
        return [
            self._input(f"random {number}", "random", min(length, room), RANDOM_TARGET)
            for number, length in enumerate(RANDOM_PROMPTS, 1)
        ]

    def long(self, cap: int, *, reach: bool, spare: int = 0) -> tuple[list[Input], list[LengthLimit]]:
        """Inputs just past each of the model's limits, and the limits that are out of reach.

        With `reach`, one input is as long as the cap, or as the model takes.
        """
        room = min(cap, self.longest - spare) if self.longest else cap
        shapes, unreached = {self._fitted(LONG_PROMPT + PAST_LIMIT, LONG_TARGET, room)}, []
        if reach:
            shapes.add((room, room - 1) if self._two_sided else self._fitted(room, LIMIT_TARGET, room))
        for limit in architecture.length_limits(self._config):
            past = limit.length + PAST_LIMIT
            needed = past if self._two_sided else past + LIMIT_TARGET
            if needed > room:
                unreached.append(replace(limit, long_cap=needed if needed <= (self.longest or needed) else 0))
            elif self._two_sided:
                shapes.add((past, past))
            else:
                shapes.add((past, LIMIT_TARGET))
                if limit.name == LengthLimit.WINDOW:
                    # A cache that fills up while decoding takes another path than a long prompt.
                    shapes.add((max(2, limit.length - LIMIT_TARGET // 2), LIMIT_TARGET))
        # A longer target on the same prompt covers a shorter one.
        targets = dict(sorted(shapes))
        return [self._input(f"long {p}", "long", p, t) for p, t in targets.items()], unreached

    def _fitted(self, prompt: int, target: int, room: int) -> tuple[int, int]:
        if self._two_sided:
            return min(prompt, room), min(target, room - 1)
        target = min(target, room - 1)
        return min(prompt, room - target), target

    def _input(self, name: str, group: str, prompt: int, target: int) -> Input:
        drawn = self.draw(f"{name}/prompt", prompt), self.draw(f"{name}/target", target)
        return Input(name=name, group=group, prompt=drawn[0], target=drawn[1])

    def draw(self, name: str, count: int) -> list[int]:
        return [self._ordinary[index] for index in stream.integers(name, count, len(self._ordinary))]
