"""What one rank of a cell produced."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.golden import store
from harness.golden.golden import Golden
from harness.golden.sketch import Sketch, vocabulary_digests
from harness.golden.text import as_text, is_byte_level
from harness.protocol import Loaded

FORMAT = 4
UNCOUNTED = -1  # as `rank_bytes`: the backend had no means to count what it holds


@dataclass(frozen=True, kw_only=True)
class Output:
    """Tokens generated from one entry's prompt, and how the search was told to stop."""

    entry: str
    tokens: list[int]
    limit: int
    end_id: int | None = None
    score: float | None = None  # as the beam search gave it
    forced_score: float | None = None  # of the same tokens, teacher-forced on the same engine
    # For each token, how far it is behind the same engine's best, in nats. Empty where the output is the reference's.
    behind: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ProbeRun:
    """What one probe gave, or why it gave nothing."""

    answer: Any = None  # of a probe with a type of its own. A report's trace does not keep it.
    sketches: dict[str, Sketch] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    skipped: str = ""
    applies: bool = True  # false where it was skipped as meaningless for this cell
    unforced: str = ""  # why outputs that differ from the reference's have no `behind`
    raised: str = ""
    misshapen: str = ""  # the answer had the wrong number of rows, positions or ids
    transcripts: dict[str, str] = field(default_factory=dict)  # by audio file, through the engine's own front end
    remarks: list[str] = field(default_factory=list)
    wrong: str = ""  # what that front end got wrong
    follows_routes: bool = False  # an MoE was made to take the expected routes
    # Of the probe of routes: each router's largest margin that the engine's own choice went against, and how many did.
    overturned: list[float] = field(default_factory=list)
    turned: str = ""


@dataclass(frozen=True, kw_only=True)
class Trace:
    loaded: Loaded  # with its vocabularies left out: the digests and `pieces` replace them
    vocabulary: list[str] = field(default_factory=list)  # one digest a slice
    source_vocabulary: list[str] = field(default_factory=list)
    non_finite: dict[str, int] = field(default_factory=dict)  # stored weights that are NaN or infinite, by tensor
    pieces: dict[str, str] = field(default_factory=dict)  # the text of the ids that a message may name
    probes: dict[str, ProbeRun]

    @cached_property
    def _byte_level(self) -> bool:
        return is_byte_level(self.pieces.values())

    def piece(self, token: int) -> str:
        return self.text([token])

    def text(self, tokens: Sequence[int]) -> str:
        return as_text((self.pieces.get(str(token), f"<id {token}>") for token in tokens), byte_level=self._byte_level)


def trace_of(loaded: Loaded, runs: dict[str, ProbeRun], non_finite: dict[str, int], golden: Golden) -> Trace:
    """Takes what a backend said of itself, and what its probes gave."""
    facts, vocabulary = golden.facts, loaded.vocabulary
    named = {*facts.end_ids, *facts.special_ids.values(), *loaded.special_ids.values(), *loaded.end_ids}
    for entry in golden.entries:
        named.update(entry.target, entry.ids.ravel().tolist())
    named.update(*(choices.tokens for choices in golden.choices))
    for run in runs.values():
        named.update(*(output.tokens for output in run.outputs), *(s.top.tolist() for s in run.sketches.values()))
    # One vocabulary serves both sides, and has to be right for both.
    source = loaded.source_vocabulary or (vocabulary if facts.source_vocabulary else ())
    return Trace(
        loaded=replace(loaded, vocabulary=(), source_vocabulary=()),
        vocabulary=vocabulary_digests(vocabulary, facts.tokens) if vocabulary else [],
        source_vocabulary=vocabulary_digests(source, facts.source_size) if source else [],
        non_finite=non_finite,
        pieces={str(token): vocabulary[token] for token in named if 0 <= token < len(vocabulary)},
        probes=runs,
    )


def trace_bytes(trace: Trace) -> bytes:
    arrays: dict[str, Any] = {}
    probes = {}
    for name, run in trace.probes.items():
        probes[name] = vars(run) | {"sketches": list(run.sketches), "outputs": list(map(asdict, run.outputs))}
        del probes[name]["answer"]
        for entry, sketch in run.sketches.items():
            arrays[f"{name}/{entry}/values"], arrays[f"{name}/{entry}/top"] = sketch.values, sketch.top
    described = {each.name: getattr(trace, each.name) for each in fields(trace)}
    description = described | {"loaded": asdict(trace.loaded), "probes": probes}
    return store.as_bytes(version=FORMAT, description=description, arrays=arrays)


def load_trace(path: Path) -> Trace:
    _, description, arrays = store.load(path, version=FORMAT)
    probes = {}
    for name, run in description["probes"].items():
        sketches = {
            entry: Sketch(arrays[f"{name}/{entry}/values"], arrays[f"{name}/{entry}/top"]) for entry in run["sketches"]
        }
        outputs = [Output(**output) for output in run["outputs"]]
        probes[name] = ProbeRun(**run | {"sketches": sketches, "outputs": outputs})
    return Trace(**description | {"loaded": Loaded(**description["loaded"]), "probes": probes})


def first_difference(output: Output, golden: Golden) -> int | None:
    pairs = zip(output.tokens, golden[output.entry].target, strict=False)
    return next((step for step, (actual, expected) in enumerate(pairs) if actual != expected), None)
