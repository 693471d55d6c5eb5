"""Forces an engine's own output back through it, which shows whether each token was that engine's best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from harness.backends.client import BackendClient, Misshapen
from harness.core.trace import Output, ProbeRun
from harness.golden.golden import Entry
from harness.golden.sketch import Floats, log_sum_exp
from harness.protocol import Unsupported

# Takes an entry, a step and its logits. Returns the logits of the tokens that could have been chosen at that step.
Rivals = Callable[[Entry, int, Floats], Floats]


def with_own_logits(
    client: BackendClient,
    entries: Sequence[Entry],
    outputs: Sequence[Output],
    rivals: Rivals = lambda _entry, _step, logits: logits,
) -> ProbeRun:
    """Forces outputs back in the batches, and by the code path, that generated them.

    Each entry has the prompt that was used and the reference's tokens. A batch that has those needs no check.
    """
    mode = next(mode for mode in ("prefill", "cached", "forward") if mode in client.loaded.modes)
    by_name, checked = {output.entry: output for output in outputs}, []
    for batch in client.batches(entries):
        own = [by_name[entry.name] for entry in batch]
        if all(x.tokens == entry.target[: len(x.tokens)] for entry, x in zip(batch, own, strict=True)):
            checked += own
            continue
        forced = [
            replace(entry, target=_forcible(x, client.facts.end_ids) or entry.target)
            for entry, x in zip(batch, own, strict=True)
        ]
        try:
            answers = list(client.answers(forced, mode))
        except Unsupported as error:
            return ProbeRun(outputs=list(outputs), unforced=str(error))
        if answers[0][1].ndim == 1:
            return ProbeRun(outputs=list(outputs), unforced="the engine gives no whole logits")
        for output, (entry, logits) in zip(own, answers, strict=True):
            behind = _behind(entry, logits, client.facts.width, rivals) if output.tokens else []
            checked.append(replace(output, behind=behind))
    return ProbeRun(outputs=checked)


def scored(client: BackendClient, entry: Entry, output: Output) -> Output:
    """Adds the score that the same engine gives the same tokens, teacher-forced."""
    if not output.tokens:
        return replace(output, forced_score=math.nan)
    ((_, logits),) = client.answers([replace(entry, target=output.tokens)], client.loaded.modes[0])
    if logits.ndim == 1:
        return replace(output, forced_score=float(logits.sum()))
    with np.errstate(all="ignore"):
        pairs = zip(logits.astype(np.float64), output.tokens, strict=True)
        return replace(output, forced_score=sum(float(row[token]) - log_sum_exp(row) for row, token in pairs))


def _forcible(output: Output, end_ids: Sequence[int]) -> list[int]:
    """The tokens up to the limit or the model's EOS token. What goes past either is a fault of stopping."""
    ends = [step + 1 for step, token in enumerate(output.tokens) if token in end_ids]
    return output.tokens[: min([output.limit, *ends])]


def _behind(entry: Entry, logits: Floats, width: int, rivals: Rivals) -> list[float]:
    if max(entry.target) >= logits.shape[1]:
        raise Misshapen(f"token {max(entry.target):,} was generated, and the logits have {logits.shape[1]:,}")
    rows = logits[:, :width]
    with np.errstate(all="ignore"):
        best = [rivals(entry, step, row).max(initial=-np.inf) for step, row in enumerate(rows)]
        return [float(x) for x in np.maximum(best - logits[range(len(rows)), entry.target], 0)]
