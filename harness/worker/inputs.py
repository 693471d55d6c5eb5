"""The token ids that a golden is recorded on: the user's text, random ids, and long inputs."""

from dataclasses import dataclass, field
from typing import Any

from harness.errors import HarnessError
from harness.trace import stream
from harness.worker import architecture

# Four rows of 16 give each probe the 64 positions that its noise is pooled over.
RANDOM_PROMPTS = (2, 7, 19, 40)
RANDOM_TARGET = 16
LONG_PROMPT = 128
LONG_TARGET = 64
PAST_LIMIT = 8
LIMIT_TARGET = 32


@dataclass
class Input:
    name: str
    group: str
    prompt: list[int]
    target: list[int] = field(default_factory=list)
    text: str = ""


class Inputs:
    def __init__(self, config: Any, tokenizer: Any, width: int) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._two_sided = bool(config.is_encoder_decoder)
        self._longest = architecture.max_length(config)
        special = set(tokenizer.all_special_ids) | set(tokenizer.get_added_vocab().values())
        known = sorted(set(tokenizer.get_vocab().values()))
        self._ordinary = [token for token in known if token < width and token not in special]

    def text(self, prompts: list[str], max_new_tokens: int, *, seeded: bool) -> list[Input]:
        inputs = []
        for number, text in enumerate(prompts, 1):
            # A seeded model knows no words, so each word stands for one id.
            ids = [self._draw(w, 1)[0] for w in text.split()] if seeded else self._tokenizer(text).input_ids
            needed = max(len(ids), max_new_tokens) if self._two_sided else len(ids) + max_new_tokens
            if not ids:
                raise HarnessError(f"Prompt {number} has no tokens. Remove it.")
            if self._longest and needed > self._longest:
                raise HarnessError(
                    f"Prompt {number} has {len(ids):,} tokens and asks for {max_new_tokens} more, but the model "
                    f"takes {self._longest:,}. Shorten it, or lower max_new_tokens."
                )
            if (trusted := architecture.trusted_length(self._config)) and needed > trusted:
                raise HarnessError(
                    f"Prompt {number} and its output come to {needed:,} tokens. Past {trusted}, transformers itself "
                    "rounds this model's ALiBi, so it is no reference there. Shorten the prompt."
                )
            inputs.append(Input(f"prompt {number}", "text", ids, text=text))
        return inputs

    def random(self) -> list[Input]:
        room = (self._longest or LONG_PROMPT) - RANDOM_TARGET
        if room < 1:
            raise HarnessError(f"The model takes {self._longest} tokens, too few to probe. Allow it 32 or more.")
        return [
            self._input(f"random {number}", "random", min(length, room), RANDOM_TARGET)
            for number, length in enumerate(RANDOM_PROMPTS, 1)
        ]

    def long(self, cap: int) -> tuple[list[Input], list[str]]:
        """Inputs just past each of the model's limits, and the limits that are out of reach."""
        trusted = architecture.trusted_length(self._config)
        room = min(length for length in (cap, self._longest, trusted) if length)
        shapes, unreached = {self._fitted(LONG_PROMPT + PAST_LIMIT, LONG_TARGET, room)}, []
        if trusted:
            unreached.append(f"past {trusted} tokens, where transformers itself rounds this model's ALiBi")
        for limit in architecture.length_limits(self._config):
            past = limit.length + PAST_LIMIT
            needed = past if self._two_sided else past + LIMIT_TARGET
            if needed > room:
                mend = f"; set long_cap to {needed}" if needed <= (self._longest or needed) else ""
                unreached.append(f"the {limit.name} of {limit.length:,} tokens{mend}")
            elif self._two_sided:
                shapes.add((past, past))
            else:
                shapes.add((past, LIMIT_TARGET))
                if limit.name == "sliding window":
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
        return Input(name, group, self._draw(f"{name}/prompt", prompt), self._draw(f"{name}/target", target))

    def _draw(self, name: str, count: int) -> list[int]:
        return [self._ordinary[index] for index in stream.integers(name, count, len(self._ordinary))]
