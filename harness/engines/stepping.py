"""Decoding for engines that give only the next token's logits, and leave the loop to their caller."""

from collections.abc import Callable, Sequence

import numpy as np

from harness.golden.sketch import Floats
from harness.protocol import Generation, Request, Search, Unsupported

NOTE = "Its list of EOS tokens was compared, but not where it stops: this engine leaves that to your code."

Step = Callable[[Sequence[int]], Floats]  # takes a token for each row, and gives [rows, vocabulary]
Prefill = Callable[[Sequence[Sequence[int]], int], tuple[Floats, Step]]  # takes the prompts, and the steps to come


def forced(prefill: Prefill, requests: Sequence[Request]) -> list[Floats]:
    longest = max(len(request.target) for request in requests)
    first, step = prefill([request.prompt for request in requests], longest)
    # A row that has ended stays in the batch, on its last token.
    rest = [step([x.target[min(index, len(x.target) - 1)] for x in requests]) for index in range(longest - 1)]
    return [np.array([each[row] for each in [first, *rest][: len(x.target)]]) for row, x in enumerate(requests)]


def greedy(prefill: Prefill, prompts: Sequence[Sequence[int]], search: Search, ends: Sequence[int]) -> list[Generation]:
    if search.beams > 1:
        raise Unsupported("the engine has no beam search")
    ends = ends if search.end_id is None else [search.end_id]
    outputs: list[list[int]] = [[] for _ in prompts]
    logits, step = prefill(prompts, search.max_new_tokens)
    for count in range(1, search.max_new_tokens + 1):
        for tokens, row in zip(outputs, logits, strict=True):
            if not tokens or tokens[-1] not in ends:
                tokens.append(int(row.argmax()))
        if count == search.max_new_tokens or all(tokens[-1] in ends for tokens in outputs):
            break
        logits = step([tokens[-1] for tokens in outputs])
    return [Generation(tokens) for tokens in outputs]
