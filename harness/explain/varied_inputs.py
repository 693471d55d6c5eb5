"""Runs the reference on inputs that are changed as a faulty engine might change them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from harness.backends.client import BackendClient, client_for
from harness.core.roundings import Rounding
from harness.core.step import Context
from harness.explain.observations import Tried
from harness.golden.golden import Entry, Golden
from harness.golden.sketch import Floats
from harness.protocol import Request
from harness.reference import rounded
from harness.reference.model import load_reference
from harness.support.spelling import quoted
from harness.tokenizer.tokenizing import load_tokenizer

_MOST_TOKENS = 300  # that are tried in the place of a start or a language token
_CUTS = (64, 128, 256, 512, 1024, 2048, 4096)


@dataclass(frozen=True)
class _Variation:
    fault: str  # it goes on from the engine's name
    request: Callable[[Request], Request] = lambda request: request
    lead: Sequence[int] | None = None  # what the decoder starts from
    skips_rows: bool = False  # an encoder's first states are those of padding


def with_each_input_changed(
    context: Context, golden: Golden, names: list[str], batch: list[str], weights: Rounding | None
) -> list[Tried]:
    """`batch` has all the entries that the engine was given along with these."""
    reference = load_reference(context, golden.facts)
    client, entries = client_for(reference, golden, context.progress), [golden[name] for name in names]
    tokenizer, lead = load_tokenizer(context.reference_path), getattr(reference.task, "lead", None)
    batches = client.batches([golden[name] for name in batch])
    longest = next(max(len(x.prompt) for x in each) for each in batches if any(x is entries[0] for x in each))
    variations = [
        *_of_the_prompt(golden, entries, longest, tokenizer),
        *_of_special_tokens(golden, reference, tokenizer),
    ]
    tried = []
    with rounded.applied(weights, reference.model):
        for variation in variations:
            context.progress("explaining")
            vars(reference.task)["lead"] = variation.lead or lead
            sketches = {entry.name: client.sketch(entry, _rows(client, entry, variation)).values for entry in entries}
            tried.append(Tried(variation.fault, sketches))
    return tried


def _rows(client: BackendClient, entry: Entry, variation: _Variation) -> Floats:
    request = variation.request(client.request(entry))
    if entry.kind == "logits":
        (rows,) = client.backend.logits([request], "forward")
        return np.asarray(rows)
    states = client.backend.encode([request])[0].states
    return np.asarray(states[-len(entry.prompt) :] if variation.skips_rows else states[: len(entry.prompt)])


def _of_the_prompt(golden: Golden, entries: Sequence[Entry], longest: int, tokenizer: Any) -> Iterator[_Variation]:
    task, length = golden.facts.task, max(len(entry.prompt) for entry in entries)
    if any(any(entry.token_types) for entry in entries):
        yield _Variation("ignores the token types", lambda x: replace(x, token_types=()))
    if task == "speech":
        return
    for pad in {0, tokenizer.pad_token_id or 0} if any(len(entry.prompt) < longest for entry in entries) else ():
        for left in (True,) if task == "decoder" else (True, False):
            padded = partial(_padded, length=longest, pad=pad, left=left)
            yield _Variation("ignores the attention mask, and attends to a batch's padding", padded, skips_rows=left)
    if task == "encoder":
        return
    yield _Variation("drops a prompt's first token", lambda x: replace(x, prompt=x.prompt[1:] or x.prompt))
    yield _Variation("drops a prompt's last token", lambda x: replace(x, prompt=x.prompt[:-1] or x.prompt))
    if (bos := tokenizer.bos_token_id) is not None:
        yield _Variation("puts a BOS token before each prompt", lambda x: replace(x, prompt=[bos, *x.prompt]))
    if task != "decoder" and (end := tokenizer.eos_token_id) is not None:
        yield _Variation("puts an EOS token after each source", lambda x: replace(x, prompt=[*x.prompt, end]))
    for cut in (cut for cut in _CUTS if cut < length):
        yield _Variation(f"keeps only a prompt's last {cut:,} tokens", partial(_cut, kept=slice(-cut, None)))
        yield _Variation(f"keeps only a prompt's first {cut:,} tokens", partial(_cut, kept=slice(cut)))


def _of_special_tokens(golden: Golden, reference: Any, tokenizer: Any) -> Iterator[_Variation]:
    def name(token: int) -> str:
        return quoted(str(tokenizer.convert_ids_to_tokens(token)))

    if golden.facts.task == "speech":
        for token in reference.task.languages:
            yield _Variation(f"takes the language to be {name(token)}", partial(_in_language, token=token))
    if golden.facts.task != "encoder-decoder":
        return
    start, *prefix = reference.task.lead
    special = sorted({*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()})[:_MOST_TOKENS]
    special = [token for token in special if token < golden.facts.width]
    for token in {*golden.facts.special_ids.values(), *golden.facts.end_ids} - {start}:
        yield _Variation(f"starts the decoder from {name(token)}, and not {name(start)}", lead=[token, *prefix])
    if prefix:
        yield _Variation(f"does not force the first token, {name(prefix[0])}", lead=[start])
        for token in {*special, prefix[0] - 1, prefix[0] + 1} & {*range(golden.facts.width)} - {prefix[0]}:
            yield _Variation(
                f"forces {name(token)} as the target language, and not {name(prefix[0])}", lead=[start, token]
            )


def _padded(request: Request, *, length: int, pad: int, left: bool) -> Request:
    def filled(values: Sequence[int], filler: int) -> list[int]:
        padding = [filler] * (length - len(values))
        return [*padding, *values] if left else [*values, *padding]

    return replace(
        request, prompt=filled(request.prompt, pad), token_types=request.token_types and filled(request.token_types, 0)
    )


def _cut(request: Request, *, kept: slice) -> Request:
    return replace(request, prompt=request.prompt[kept])


def _in_language(request: Request, *, token: int) -> Request:
    return replace(request, prompt=[request.prompt[0], token, *request.prompt[2:]])
