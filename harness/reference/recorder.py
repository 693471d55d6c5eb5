"""Records a golden: the float32 reference, each check's part, and how far each precision's rounding moves it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from harness.backends.batches import batches
from harness.backends.client import BackendClient
from harness.core.check import Check
from harness.core.inputs import Inputs
from harness.core.roundings import Rounding
from harness.core.step import Context
from harness.core.worker import memory
from harness.core.worker.process import imported_versions
from harness.golden.golden import Entry, Facts, Golden, Input, Provenance
from harness.golden.noise import (
    BUILT_IN_NOISES,
    FLIPPED,
    WITHOUT_OVERFLOW,
    fold,
    is_stored_only,
    measure_noise,
    stored_type,
)
from harness.golden.routes import Routing
from harness.golden.sketch import TOP, Floats, Sketch, log_sum_exp, sketch, sketch_states, top_ids, vocabulary_digests
from harness.reference import architecture, rounding
from harness.reference.activations import float32_jitter, watching_activations
from harness.reference.beams import search_again
from harness.reference.model import device_for, load_reference
from harness.reference.recording import RECORDINGS
from harness.reference.recording.common import Recording
from harness.reference.recording.images import ImageRecording
from harness.reference.recording.text import with_greedy_targets
from harness.reference.rounded import measure
from harness.reference.step_values import RoundedRun
from harness.support.errors import HarnessError
from harness.tokenizer import tokenizing

# Each stage's share of the time, against a pass over all the inputs.
_COSTS = {"generating": 1.6, "scoring": 1, "recording the checks' parts": 2}


class Recorder:
    """The reference as a check's `record` gets it. The model is loaded on first use.

    It holds one copy of the weights at a time: each rounding changes them in place, so they are loaded again.
    """

    def __init__(self, context: Context, inputs: Inputs, golden: Golden) -> None:
        """`golden` is what has been recorded so far."""
        self.context, self.inputs, self.golden = context, inputs, golden
        self.path = context.reference_path
        self.routing = Routing()  # it sees every token that the float32 reference is run on
        self.share_done: Callable[[float], None] = context.share_done  # of the current stage
        self._client: BackendClient | None = None
        self._added: list[Input] = []
        self._costs = dict(_COSTS)
        self._loads_lazily = False

    @cached_property
    def recording(self) -> Recording:
        """The task's own inputs, and the reference's tokenizer."""
        config = architecture.config_in(self.path)
        kind = ImageRecording if architecture.takes_only_images(config) else RECORDINGS[architecture.task_of(config)]
        return kind(self.path, config, self.inputs, seeded=self.golden.is_seeded)

    @property
    def client(self) -> BackendClient:
        return self._client or self._load("float32")

    @property
    def model(self) -> Any:
        return self.client.backend.model

    def continued(self, items: Sequence[Input], tokens: int) -> list[Input]:
        """The inputs, each with the reference's greedy output as its target."""
        return with_greedy_targets(self.client, items, tokens)

    def add(self, items: Sequence[Input]) -> None:
        """Makes entries of the inputs, whose noise is measured with the others'. It takes a part `with_entries`."""
        self._added += items
        width = self.recording.width(self.client.backend.task.width, self._added)
        entries = list(self.golden.entries) if width == self.golden.facts.width else []
        self._learn(width=width)
        with watching_activations(self.model) as largest, self.client.routed_by(self.routing):
            for item, rows in self.client.by_group(self._added[len(entries) :]):
                entries.append(_entry(item, rows, width))
                self.share_done(len(entries) / len(self._added))
        self.golden = replace(self.golden, entries=entries)
        if largest and largest[peak := max(largest, key=largest.__getitem__)] > self.golden.facts.largest_activation:
            self._learn(largest_activation=largest[peak], largest_activation_at=peak)

    def rounded(self, asked: Rounding, *, searches: bool = True) -> RoundedRun:
        """A run of the entries with that rounding. The reference is loaded again after it."""
        run = measure(self.client, self.golden, asked, lambda _: None, searches=searches and bool(self.golden.beams))
        self._load("float32")
        return run

    def record_parts(self, checks: Sequence[Check]) -> None:
        for check in checks:
            if check.part and check.part.applies(self.golden, self.inputs):
                value = check.record(self)  # first, since it may add to the golden
                self.golden = self.golden.with_part(check.part, value)

    def record_files(self, checks: Sequence[Check]) -> None:
        """Records the prompts, with no positions, and the facts that take no run."""
        self._loads_lazily = True
        self._begin()
        self._learn(width=self.recording.width(self.golden.facts.width, []))
        nothing, no_ids = Sketch(np.zeros((0, 1), np.float32), np.zeros(0, np.int64)), np.zeros((0, TOP), np.int64)
        prompts = self.recording.prompts or [Input(name="audio", group="none", prompt=[])]
        entries = [Entry(**vars(item), ids=no_ids, sketch=nothing, inside=np.zeros(0)) for item in prompts]
        self.golden = replace(self.golden, entries=entries)
        self.record_parts(checks)
        self._learn_vocabularies()

    def record_all(self, checks: Sequence[Check], *, every_noise: bool) -> None:
        """Without `every_noise`, only float32's is measured."""
        noises = [*BUILT_IN_NOISES, *(x for check in checks if check.part for x in check.part.noises)] * every_noise
        flips = [FLIPPED] if architecture.expert_count(architecture.config_in(self.path)) else []
        self._loads_lazily = not noises  # in float32, a model runs as fast from its files as from memory
        self._costs |= {f"measuring noise in {name}": 1 for name in ("float32", *flips, *noises)}
        self._begin()
        self._stage("generating")
        passes = itertools.count(1)
        most = self.inputs.max_new_tokens * max(1, len(list(batches(self.recording.prompts, 1))))
        with self.model.register_forward_hook(lambda *_: self.share_done(next(passes) / most)):
            inputs = self.recording.inputs(self.client)
        self._learn(unreached=self.recording.unreached)
        self._stage("scoring")
        self.add(inputs)
        self._stage("recording the checks' parts")
        self.record_parts(checks)
        self._learn_vocabularies()
        self._record_noise(noises)

    def _begin(self) -> None:
        recording, config = self.recording, architecture.config_in(self.path)
        self._learn(
            task=architecture.task_of(config),
            end_ids=recording.end_ids,
            special_ids=recording.special_ids(),
            prefix=recording.prefix,
            audio_shape=list(recording.audio_shape),
            head=architecture.head_of(config),
        )
        self._learn(image_shape=list(recording.image_shape), image_scale=list(recording.image_scale))
        if head := recording.head():
            width = (
                architecture.embedding_shape(architecture.skeleton(config))[1]
                if recording.image_shape
                else config.hidden_size
            )
            outputs = head.on_states(np.ones((1, width), np.float32)).shape[1]
            self._learn(head_outputs=outputs, head_normalizes=head.normalizes)
        self.golden = replace(self.golden, clips=recording.clips, choices=recording.choices)
        embedding_width = architecture.embedding_shape(self.model)[1]
        self._learn(width=self.client.backend.task.width, embedding_width=embedding_width)
        provenance = replace(self.golden.provenance, versions=imported_versions(), device=device_for(self.context))
        self.golden = replace(self.golden, provenance=provenance)

    def _learn_vocabularies(self) -> None:
        recording = self.recording
        source = tokenizing.source_vocabulary_of(recording.tokenizer)
        if self.model.config.model_type == "marian":
            source = source[:-1]  # its padding, which converters drop
        tokens = min(self.golden.facts.width, len(recording.vocabulary))
        self._learn(
            vocabulary=vocabulary_digests(recording.vocabulary, tokens),
            tokens=tokens,
            source_tokens=len(source),
            source_vocabulary=vocabulary_digests(source, len(source)) if source else [],
            settings=self.client.backend.task.settings(),
        )

    def _record_noise(self, names: Sequence[str]) -> None:
        golden = self.golden
        with float32_jitter(self.model):
            self._measure("float32")
        if golden.routes:
            self.client.backend.routers.flips = True
            self._measure(FLIPPED)
            self.client.backend.routers.flips = False
        for previous, name in itertools.pairwise(["", *names]):
            if name in WITHOUT_OVERFLOW and golden.facts.overflows_float16:
                continue
            # int8 rounds the weights that it finds, and leaves its own rounding as it is.
            if previous and not (name.startswith("int8_") and previous.endswith(("int8", "float32", name[5:]))):
                self._load(rounding.loaded_dtype(name))
            with rounding.in_built_in_precision(self.model, name):
                differences = self._measure(name)
                if not is_stored_only(name):
                    continue
                dtype = stored_type(name)
                if name in golden.noise:
                    golden.rounded_beams[dtype] = search_again(self.client, golden.beams, golden.entries)
            for entry, difference in zip(golden.entries, differences, strict=True):
                entry.shifts[dtype] = fold(difference)
        for name, (other, factor) in WITHOUT_OVERFLOW.items():
            if other in golden.noise:
                golden.noise.setdefault(name, golden.noise[other].scaled(factor))

    def _measure(self, name: str) -> list[Floats]:
        golden = self.golden
        self._stage(f"measuring noise in {name}")
        # Other weights are another model, with routes of its own.
        routing = Routing(golden.routes, follows=not is_stored_only(name))
        with self.client.routed_by(routing if golden.routes else None):
            differences, overturned = self.client.differences(golden.entries, self.share_done)
        if all(np.isfinite(difference).all() for difference in differences):
            noise = measure_noise(differences, [entry.group for entry in golden.entries], overturned)
            golden.noise[name] = replace(noise, by_router=routing.moved)
        return differences

    def _stage(self, name: str) -> None:
        before = sum(self._costs[stage] for stage in itertools.takewhile(name.__ne__, self._costs))

        def share_done(share: float) -> None:
            self.context.share_done((before + min(share, 1) * self._costs[name]) / sum(self._costs.values()))

        self.context.progress(name)
        self.share_done = share_done
        share_done(0)

    def _learn(self, **facts: Any) -> None:
        self.golden = replace(self.golden, facts=replace(self.golden.facts, **facts))
        if self._client:
            self._client.facts = self.golden.facts

    def _load(self, dtype: str) -> BackendClient:
        self.context.progress(f"loading in {dtype}")
        golden = self.golden
        self._client = client = self._client or BackendClient(None, golden.facts, golden.clips, self.context.progress)
        client.backend = None
        memory.release()
        client.backend = load_reference(self.context, golden.facts, dtype, lazily=self._loads_lazily)
        return client


def empty_golden(inputs: Inputs, provenance: Provenance) -> Golden:
    facts = Facts(task="", end_ids=[], special_ids={}, max_new_tokens=inputs.max_new_tokens)
    return Golden(facts=facts, provenance=provenance, entries=[], noise={})


def _entry(item: Input, rows: Floats, width: int) -> Entry:
    if not np.isfinite(rows[:, :width]).all():
        raise HarnessError(f"The reference itself gives non-finite output for {item.name}. Check its weights.")
    if item.kind != "logits":
        nothing = np.zeros((len(rows), TOP), np.int64)
        return Entry(**vars(item), ids=nothing, sketch=sketch_states(rows), inside=np.zeros(len(rows)))
    ids = top_ids(rows, width)
    inside = [log_sum_exp(row[:width]) - log_sum_exp(row) if len(row) > width else 0.0 for row in rows.astype(float)]
    taken = replace(sketch(rows, ids=ids, forced=item.target, width=width), top=ids[:, 0])
    return Entry(**vars(item), ids=ids, sketch=taken, inside=np.array(inside))
