"""Teacher-forced logits, or an encoder's hidden states, through each of an engine's code paths."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np

from harness.backends.client import BackendClient, Inapplicable
from harness.compare.expectation import Expectation
from harness.compare.probes import judge_forced, on_every_rank
from harness.core.check import Evidence, LongestInput, ModelCheck, Question
from harness.core.finding import SUBTLE_FAULT, Finding, Probe, note
from harness.core.instance import Instance
from harness.core.trace import ProbeRun
from harness.golden.golden import FLOAT16_MAX, Entry, Golden
from harness.golden.sketch import Sketch
from harness.protocol import Unsupported

POOLED_POSITIONS = 64
THREADS = 4
LAST_STEPS = 16  # where a long input is to fill a window while decoding, these are the steps that pass it

_MODES = {
    "forward": "one forward pass",
    "cached": "cached decoding",
    "prefill": "prefill",
    "chunked": "chunked prompts",
}
BATCHED = Probe[None]("batched", "batched prompts", sees_every_token=True)
RANDOM = Probe[None]("random", "random tokens")
SINGLE = Probe[None]("single", "single requests")
BY_MODE = {mode: Probe[None](mode, title) for mode, title in _MODES.items()}
CONCURRENT = Probe[None]("concurrent", "concurrent requests", required=False, is_a_feature=True)
LONG = Probe[None]("long", "long inputs", is_long=True)
LONG_BY_MODE = {x: replace(LONG, name=f"long-{x}", title=f"long inputs by {title}") for x, title in _MODES.items()}
REPEATED = Probe[None]("repeated", "repeated requests")


def batched_entries(golden: Golden) -> list[Entry]:
    """The prompts, and the random inputs too where the prompts have too few positions to pool the noise over."""
    text = golden.group("text")
    return text if sum(len(entry.target) for entry in text) >= POOLED_POSITIONS else text + golden.group("random")


class ShortInputs(ModelCheck):
    """The prompts and random ids: in a batch, alone, and in each mode."""

    probes = (BATCHED, RANDOM, SINGLE, *BY_MODE.values())
    needs = (BackendClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        client, random = instance[BackendClient], golden.group("random")
        fullest, *others = client.loaded.modes
        yield BATCHED, partial(client.forced, batched_entries(golden), fullest)
        yield RANDOM, partial(client.forced, random, fullest)
        alone = random[:1] + random[-2:] if instance.saves_time else golden.group("text")[:1] + random
        yield SINGLE, partial(client.forced, alone, fullest, alone=True)
        for mode in others:
            yield BY_MODE[mode], partial(client.forced, random, mode)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        yield from on_every_rank(evidence, self.probes, judge_forced)
        if not isinstance(evidence.expectation, Expectation):
            return
        facts, trace = evidence.golden.facts, evidence.traces[0]
        yield from map(note, [*trace.loaded.notes, *(x for run in trace.probes.values() for x in run.remarks)])
        if facts.overflows_float16 and "float16" in trace.loaded.computed.split("_"):
            yield note(
                f"The model overflows float16: {facts.largest_activation_at} reaches {facts.largest_activation:,.0f}, "
                f"over {FLOAT16_MAX:,.0f}. Use {trace.loaded.computed.replace('float16', 'bfloat16')}.",
                explains_a_failure=True,
            )
        if (hidden := evidence.expectation.sharpness.hides_below) > SUBTLE_FAULT:
            what, unit = ("hidden states", "") if facts.task == "encoder" else ("log-probabilities", " nats")
            yield note(f"Its rounding can hide a fault that moves {what} by up to {hidden:.2g}{unit}.")


class LongInputs(ModelCheck):
    """Requests that strain an engine's state: threads, inputs past each window, and then short inputs again."""

    probes = (CONCURRENT, LONG, *LONG_BY_MODE.values(), REPEATED)
    needs = (BackendClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        client, long, random = instance[BackendClient], golden.group("long"), golden.group("random")
        modes = client.loaded.modes
        yield CONCURRENT, partial(_concurrent, instance, random[-2:] if instance.saves_time else random)
        # Where a prompt can be prefilled, feeding a long one token by token only takes time.
        first, *others = [mode for mode in modes if mode != "cached" or "prefill" not in modes]
        in_first_mode = cache(partial(client.forced, long, first, alone=True))
        if long:  # an image encoder takes one size
            yield LONG, in_first_mode
        for mode in others:
            if instance.saves_time and (golden.facts.task, first, mode) == ("decoder", "forward", "prefill"):
                yield LONG_BY_MODE[mode], partial(_decoding_the_ends, client, long, in_first_mode)
            else:
                yield LONG_BY_MODE[mode], partial(client.forced, long, mode, alone=True)
        yield REPEATED, partial(client.forced, random, modes[0])

    def judge(self, evidence: Evidence) -> Iterator[Finding | LongestInput]:
        yield from on_every_rank(evidence, self.probes, judge_forced)
        yield LongestInput(
            evidence.golden.longest(x for run in evidence.traces[0].probes.values() for x in run.sketches)
        )


def _concurrent(instance: Instance, entries: list[Entry]) -> ProbeRun:
    client = instance[BackendClient]
    if not client.loaded.concurrent and instance.context.ranks > 1:
        raise Inapplicable("all ranks must get their requests in the same order")
    if not client.loaded.concurrent:
        raise Unsupported("the backend takes one request at a time")
    with ThreadPoolExecutor(THREADS) as pool:
        parts = pool.map(lambda entry: client.sketches([entry], client.loaded.modes[0]), entries)
        return ProbeRun(sketches={name: taken for part in parts for name, taken in part.items()})


def _decoding_the_ends(client: BackendClient, long: list[Entry], in_one_pass: Callable[[], ProbeRun]) -> ProbeRun:
    """Prefills all but the last steps of each long input. The positions before those are the one pass's."""
    sketches, cut = {}, -LAST_STEPS
    for entry in long:
        prompt, before = entry.prompt + entry.target[:cut], in_one_pass().sketches[entry.name]
        end = replace(entry, prompt=prompt, target=entry.target[cut:], ids=entry.ids[cut:])
        (last,) = client.sketches([end], "prefill").values()
        sketches[entry.name] = Sketch(np.vstack([before.values[:cut], last.values]), np.r_[before.top[:cut], last.top])
    return ProbeRun(sketches=sketches)
