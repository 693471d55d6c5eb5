"""Records a golden: the float32 reference, and how far each precision's rounding moves it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.probes.batches import batches
from harness.probes.client import BackendClient
from harness.reference import architecture, rounding
from harness.reference.activations import float32_jitter, watching_activations
from harness.reference.declared import declared_by
from harness.reference.model import device_for, load_reference
from harness.reference.recording import RECORDINGS
from harness.reference.recording.text import search_again
from harness.reference.recording.weights import describe_weights
from harness.support.errors import HarnessError
from harness.tokenizer import tokenizing
from harness.trace.checksums import Weight
from harness.trace.golden import Beam, Entry, Facts, Golden, Input, save_golden
from harness.trace.head import pool
from harness.trace.noise import (
    BLOCK_NOISES,
    BUILT_IN_NOISES,
    FLIPPED,
    WITHOUT_OVERFLOW,
    Noise,
    fold,
    is_stored_only,
    measure_noise,
    stored_type,
)
from harness.trace.routes import Routes, Routing
from harness.trace.sketch import TOP, Floats, Sketch, log_sum_exp, sketch, sketch_states, top_ids, vocabulary_digests
from harness.trace.wording import Wording
from harness.wire.jobs import RecordGolden
from harness.wire.messages import Context
from harness.worker import memory
from harness.worker.process import imported_versions

# Each stage's share of the time, against a pass over all the inputs.
_COSTS = {"generating": 1.6, "scoring": 1, "searching": 1.5, "taking checksums": 1.5}


def run(context: Context, job: RecordGolden) -> None:
    noises = (*BUILT_IN_NOISES, *(BLOCK_NOISES if job.inputs.for_servers else ())) if job.every_noise else ()
    wanted = {"searching": job.beams, "taking checksums": job.checksums}
    costs = {stage: cost for stage, cost in _COSTS.items() if wanted.get(stage, True)}
    passes = ("float32", *([FLIPPED] if architecture.expert_count(architecture.config_in(job.path)) else []), *noises)
    recorder = Recorder(context, job, costs | {f"measuring noise in {name}": 1 for name in passes})
    if job.static:
        recorder.record_files()
    else:
        recorder.record_reference()
        recorder.record_noise(noises)
    golden = Golden(
        facts=recorder.facts,
        provenance=replace(job.provenance, versions=imported_versions(), device=recorder.device),
        entries=recorder.entries,
        noise=recorder.noise,
        beams=recorder.recording.beams,
        choices=recorder.recording.choices,
        clips=recorder.recording.clips,
        weights=recorder.weights,
        rounded_beams=recorder.rounded_beams,
        declared=declared_by(Path(job.path)),
        routes=recorder.routes,
        wording=recorder.wording(),
    )
    save_golden(golden, context.folder / "golden.safetensors")


class Recorder:
    """Holds one copy of the weights at a time: each rounding spoils it, and it is loaded again."""

    def __init__(self, context: Context, job: RecordGolden, costs: dict[str, float]) -> None:
        self._context, self._job, self._costs = context, job, costs
        path, given = job.path, job.inputs
        config = architecture.config_in(path)
        task = architecture.task_of(config)
        self.recording = RECORDINGS[task](path, config, given)
        self.device = device_for(context)
        self.facts = Facts(
            task=task,
            end_ids=self.recording.end_ids,
            special_ids=self.recording.special_ids(),
            prefix=self.recording.prefix,
            audio_shape=list(self.recording.audio_shape),
            max_new_tokens=given.max_new_tokens,
            head=architecture.head_of(config),
        )
        if head := self.recording.head():
            outputs = head.apply(pool(np.ones((1, config.hidden_size), np.float32))[None]).shape[1]
            self.facts = replace(self.facts, head_outputs=outputs, head_normalizes=head.normalizes)
        self.entries: list[Entry] = []
        self.noise: dict[str, Noise] = {}
        self.routes: Routes | None = None
        self.weights: list[Weight] = []
        self.rounded_beams: dict[str, list[Beam]] = {}
        self._client = BackendClient(None, self.facts, self.recording.clips, lambda: context.progress(""))

    def record_files(self) -> None:
        """The prompts, with no positions, and the facts that take no run."""
        self._load_first()
        self._learn(width=self.recording.width(self.facts.width, []))
        nothing = Sketch(np.zeros((0, 1), np.float32), np.zeros(0, np.int64))
        for item in self.recording.prompts or [Input(name="audio", group="none", prompt=[])]:
            self.entries.append(
                Entry(**vars(item), ids=np.zeros((0, TOP), np.int64), sketch=nothing, inside=np.zeros(0))
            )
        self._learn_vocabularies()

    def record_reference(self) -> None:
        self._load_first()
        recording = self.recording
        share_done, passes = self._stage("generating"), itertools.count(1)
        most = self.facts.max_new_tokens * max(1, len(list(batches(recording.prompts, 1))))
        with self._model.register_forward_hook(lambda *_: share_done(next(passes) / most)):
            inputs = recording.inputs(self._client)
        self._learn(width=recording.width(self.facts.width, inputs))
        share_done = self._stage("scoring")
        routing = Routing()
        with watching_activations(self._model) as largest, self._client.routed_by(routing):
            for item, rows in self._client.by_group(inputs):
                self.entries.append(_entry(item, rows, self.facts.width))
                share_done(len(self.entries) / len(inputs))
        if self._job.beams:
            self._stage("searching")
            with self._client.routed_by(routing):
                recording.search(self._client, self.entries)
        self.routes = routing.routes()
        if self._job.checksums:
            self.weights = describe_weights(self._model, self._stage("taking checksums"))
        peak = max(largest, key=lambda name: largest[name])
        self._learn(largest_activation=largest[peak], largest_activation_at=peak, unreached=recording.unreached)
        self._learn_vocabularies()

    def wording(self) -> Wording | None:
        if served := self.recording.served:
            return served.wording(self.entries, self.facts.end_ids)
        return Wording() if self._job.inputs.for_servers else None

    def _load_first(self) -> None:
        self._load("float32")
        embedding_width = self._model.get_input_embeddings().weight.shape[1]
        self._learn(width=self._client.backend.task.width, embedding_width=embedding_width)

    def _learn_vocabularies(self) -> None:
        recording = self.recording
        source = tokenizing.source_vocabulary_of(recording.tokenizer)
        if self._model.config.model_type == "marian":
            source = source[:-1]  # its padding, which converters drop
        tokens = min(self.facts.width, len(recording.vocabulary))
        self._learn(
            vocabulary=vocabulary_digests(recording.vocabulary, tokens),
            tokens=tokens,
            source_tokens=len(source),
            source_vocabulary=vocabulary_digests(source, len(source)) if source else [],
            settings=self._client.backend.task.settings(),
        )

    def record_noise(self, names: Sequence[str]) -> None:
        with float32_jitter(self._model):
            self._measure("float32")
        if self.routes:
            self._client.backend.routers.flips = True
            self._measure(FLIPPED)
            self._client.backend.routers.flips = False
        for previous, name in itertools.pairwise(["", *names]):
            if name in WITHOUT_OVERFLOW and self.facts.overflows_float16:
                continue
            # int8 rounds the weights that it finds, and leaves its own rounding as it is.
            if previous and not (name.startswith("int8_") and previous.endswith(("int8", "float32", name[5:]))):
                self._load(rounding.loaded_dtype(name))
            with rounding.in_built_in_precision(self._model, name):
                differences = self._measure(name)
                if not is_stored_only(name):
                    continue
                dtype = stored_type(name)
                if name in self.noise:
                    self.rounded_beams[dtype] = search_again(self._client, self.recording.beams, self.entries)
            for entry, difference in zip(self.entries, differences, strict=True):
                entry.shifts[dtype] = fold(difference)
        for name, (other, factor) in WITHOUT_OVERFLOW.items():
            if other in self.noise:
                self.noise.setdefault(name, self.noise[other].scaled(factor))

    @property
    def _model(self) -> Any:
        return self._client.backend.model

    def _stage(self, name: str) -> Callable[[float], None]:
        """Begins a stage, and returns what takes the share of it that is done."""
        before = sum(self._costs[stage] for stage in itertools.takewhile(name.__ne__, self._costs))

        def share_done(share: float) -> None:
            self._context.share_done((before + min(share, 1) * self._costs[name]) / sum(self._costs.values()))

        self._context.progress(name)
        share_done(0)
        return share_done

    def _learn(self, **facts: Any) -> None:
        self.facts = self._client.facts = replace(self.facts, **facts)

    def _load(self, dtype: str) -> None:
        self._context.progress(f"loading in {dtype}")
        self._client.backend = None
        memory.release()
        job = self._job
        self._client.backend = load_reference(job.path, self.facts, self._context, dtype, streamed=job.streamed)

    def _measure(self, name: str) -> list[Floats]:
        # Other weights are another model, with routes of its own.
        routing = Routing(self.routes, follows=not is_stored_only(name))
        with self._client.routed_by(routing if self.routes else None):
            differences, overturned = self._client.differences(self.entries, self._stage(f"measuring noise in {name}"))
        if all(np.isfinite(difference).all() for difference in differences):
            noise = measure_noise(differences, [entry.group for entry in self.entries], overturned)
            self.noise[name] = replace(noise, by_router=routing.moved)
        return differences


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
