"""The float32 reference's trace, the noise of each precision, and where both came from."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.trace import store
from harness.trace.checksums import STORAGES, Weight
from harness.trace.declared import EXPERTS, Declared
from harness.trace.noise import Noise, is_stored_only, stored_type
from harness.trace.routes import Routes, routes_in
from harness.trace.sketch import TOP_COLUMNS, Floats, Ids, Sketch
from harness.trace.wording import Wording, wording_from

FORMAT = 5
FLOAT16_MAX = 65504.0
ANY_TOKEN = "any"


@dataclass(frozen=True, kw_only=True)
class Input:
    name: str
    group: str  # "text" (the target is the reference's greedy output), "random", "long", "pooled" or "head"
    kind: str = "logits"  # or an encoder's "states", "pooled" or "head", whose target only names the positions
    prompt: list[int]
    target: list[int] = field(default_factory=list)
    token_types: list[int] = field(default_factory=list)
    clip: str = ""  # one of the golden's, or a built-in one
    text: str = ""


@dataclass(frozen=True, kw_only=True)
class Entry(Input):
    """One sequence: its input, and the reference's sketch at each target position."""

    ids: Ids  # where the sketch was taken
    sketch: Sketch
    # The log of the mass inside the compared ids. Engines' own scores count the other ids too.
    inside: Floats
    # How weights rounded to each stored type move the folded sketch.
    shifts: dict[str, Floats] = field(default_factory=dict)

    def margin(self, step: int, token: int) -> float:
        """How far `token` is behind the reference's best. Outside the top ids, at least this far."""
        top = self.sketch.values[step, TOP_COLUMNS]
        found = np.flatnonzero(self.ids[step] == token)
        return float(top[0] - top[found[0] if found.size else -1])


@dataclass(frozen=True, kw_only=True)
class Beam:
    """The reference's beam search, of a fixed length so that no library's ending rules count."""

    entry: str
    beams: int
    end_id: int  # a token that is never chosen
    tokens: list[int]
    score: float
    margin: float  # the narrowest gap between a beam that was kept and one that was dropped


@dataclass(frozen=True)
class RoundingEffect:
    """What one rounding does to the reference's output."""

    noise: Noise
    # Where only the weights are rounded: how that moves each entry's folded sketch, and the searches that it gives.
    shifts: dict[str, Floats] = field(default_factory=dict)
    beams: list[Beam] | None = None
    routes: Routes | None = None


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The reference's tokens where rules choose among the logits, as in a transcript."""

    probe: str
    entry: str
    prompt: list[int]
    tokens: list[int]
    # At each step, how far the nearest tokens are behind, by id. ANY_TOKEN: how near a rule was to turning.
    rivals: list[dict[str, float]]
    score: float | None = None


@dataclass(frozen=True, kw_only=True)
class Facts:
    task: str
    end_ids: list[int]
    special_ids: dict[str, int]
    max_new_tokens: int
    prefix: list[int] = field(default_factory=list)
    audio_shape: list[int] = field(default_factory=list)
    width: int = 0  # ids below this are compared
    embedding_width: int = 0
    tokens: int = 0  # how many of the ids the tokenizer names
    vocabulary: list[str] = field(default_factory=list)  # one digest a slice
    # Where input has a vocabulary of its own: its size, and its digests.
    source_tokens: int = 0
    source_vocabulary: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    head: str = ""  # an encoder's, as its class names it, such as "SequenceClassification"
    # How many values that head, or sentence-transformers' modules, give; and whether they end by normalizing.
    head_outputs: int = 0
    head_normalizes: bool = False
    largest_activation: float = 0
    largest_activation_at: str = ""
    # Lengths at which the model changes behaviour, and which no entry crosses.
    unreached: list[str] = field(default_factory=list)

    def for_loading(self) -> dict[str, Any]:
        start = self.special_ids.get("start")
        return {"task": self.task, "end_ids": self.end_ids, "start_id": start, "prefix": self.prefix}

    @property
    def source_size(self) -> int:
        return self.source_tokens or self.tokens

    @property
    def source_digests(self) -> list[str]:
        return self.source_vocabulary or self.vocabulary

    @property
    def overflows_float16(self) -> bool:
        return self.largest_activation > FLOAT16_MAX


@dataclass(frozen=True, kw_only=True)
class Provenance:
    model: str
    revision: str | None
    fingerprint: dict[str, str]  # digests of the weights, config, tokenizer and inputs
    versions: dict[str, str]
    device: str
    named: dict[str, str | None] = field(default_factory=dict)  # `model` and `revision`, as the case wrote them


@dataclass(frozen=True, kw_only=True)
class Golden:
    facts: Facts
    provenance: Provenance
    entries: list[Entry]
    noise: dict[str, Noise]
    beams: list[Beam]
    choices: list[Choices] = field(default_factory=list)
    # The samples themselves: decoders and resamplers differ between machines by more than float32's noise.
    clips: dict[str, NDArray[np.int16]] = field(default_factory=dict)
    weights: list[Weight] = field(default_factory=list)
    rounded_beams: dict[str, list[Beam]] = field(default_factory=dict)  # with the weights of each of the `shifts`
    declared: Declared | None = None  # from format 3 on
    routes: Routes | None = None  # a mixture's, from format 4 on
    has_routes: bool = True  # if it is a mixture: earlier formats have none
    wording: Wording | None = None  # from format 5 on, where it was recorded for a server

    @cached_property
    def rows(self) -> dict[str, int]:
        return {entry.name: row for row, entry in enumerate(self.entries)}

    @cached_property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(entry.group for entry in self.entries))

    @property
    def positions(self) -> int:
        return sum(len(entry.target) for entry in self.entries)

    @property
    def lacks_routes(self) -> bool:
        """Whether it is a mixture's, and of a format from before routes."""
        stacks = any(".experts." in weight.name for weight in self.weights)
        return not self.has_routes and (stacks or bool(self.declared and any(self.declared.values(*EXPERTS))))

    def __getitem__(self, name: str) -> Entry:
        return self.entries[self.rows[name]]

    def group(self, name: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.group == name]

    def effect_of(self, noise: str) -> RoundingEffect | None:
        if noise not in self.noise:
            return None
        dtype = stored_type(noise)
        shifts = {x.name: x.shifts[dtype] for x in self.entries if is_stored_only(noise) and dtype in x.shifts}
        return RoundingEffect(self.noise[noise], shifts, self.rounded_beams.get(dtype) if shifts else None)


def save_golden(golden: Golden, path: Path) -> None:
    entries = golden.entries
    id_type = np.uint16 if golden.facts.width <= 1 << 16 else np.uint32
    arrays: dict[str, Any] = {
        "prompts": np.concatenate([entry.prompt for entry in entries]).astype(np.uint32),
        "targets": np.concatenate([entry.target for entry in entries]).astype(id_type),
        "ids": np.concatenate([entry.ids for entry in entries]).astype(id_type),
        "values": np.concatenate([entry.sketch.values for entry in entries]),
        "inside": np.concatenate([entry.inside for entry in entries]).astype(np.float32),
        "noise_by_sequence": np.array([noise.by_sequence for noise in golden.noise.values()]),
        "noise_by_slice": np.array([noise.by_slice for noise in golden.noise.values()]),
    }
    for dtype in entries[0].shifts:
        arrays[f"shift/{dtype}"] = np.concatenate([e.shifts[dtype] for e in entries]).astype(np.float32)
    arrays |= {f"clip/{name}": samples for name, samples in golden.clips.items()}
    if golden.routes:
        by_router = [np.broadcast_to(noise.by_router, golden.routes.layers.shape) for noise in golden.noise.values()]
        arrays |= golden.routes.arrays() | {"noise_by_router": np.array(by_router, np.float32)}
    if weights := golden.weights:
        arrays["weights/sums"] = np.array([[x.sums.get(name, (0, 0)) for name in STORAGES] for x in weights], np.uint32)
        arrays["weights/summaries"] = np.array([[x.norm, *x.projections] for x in weights], np.float32)
    description = {
        "weights": [[x.name, x.rows, x.width, x.form, x.quantized, x.expected, x.lossless] for x in golden.weights],
        "rounded_beams": {name: [asdict(beam) for beam in beams] for name, beams in golden.rounded_beams.items()},
        "declared": golden.declared and asdict(golden.declared),
        "has_routes": golden.has_routes,
        "wording": golden.wording and asdict(golden.wording),
        "facts": asdict(golden.facts),
        "provenance": asdict(golden.provenance),
        "entries": [[e.name, e.group, e.kind, len(e.prompt), len(e.target), e.text] for e in entries],
        "token_types": {e.name: e.token_types for e in entries if e.token_types},
        "clips": {e.name: e.clip for e in entries if e.clip},
        "choices": [asdict(choices) for choices in golden.choices],
        "precisions": list(golden.noise),
        "beams": [asdict(beam) for beam in golden.beams],
    }
    store.save(path, version=FORMAT, description=description, arrays=arrays)


def load_golden(path: Path) -> Golden:
    description, arrays = store.load(path, version=FORMAT)
    shifts = {name.removeprefix("shift/"): arrays[name] for name in arrays if name.startswith("shift/")}
    entries = []
    prompt = rows = slice(0, 0)
    for name, group, kind, prompt_length, positions, text in description["entries"]:
        prompt = slice(prompt.stop, prompt.stop + prompt_length)
        rows = slice(rows.stop, rows.stop + positions)
        ids = arrays["ids"][rows].astype(np.int64)
        entries.append(
            Entry(
                name=name,
                group=group,
                kind=kind,
                text=text,
                token_types=description.get("token_types", {}).get(name, []),
                clip=description.get("clips", {}).get(name, ""),
                prompt=arrays["prompts"][prompt].tolist(),
                target=arrays["targets"][rows].tolist(),
                ids=ids,
                sketch=Sketch(arrays["values"][rows], ids[:, 0]),
                inside=arrays["inside"][rows],
                shifts={dtype: shift[rows] for dtype, shift in shifts.items()},
            )
        )
    noises = [arrays[name] for name in ("noise_by_sequence", "noise_by_slice", "noise_by_router") if name in arrays]
    return Golden(
        facts=Facts(**description["facts"]),
        provenance=Provenance(**description["provenance"]),
        declared=Declared(**description["declared"]) if description.get("declared") else None,
        entries=entries,
        noise={name: Noise(*(x[index] for x in noises)) for index, name in enumerate(description["precisions"])},
        routes=routes_in(arrays),
        has_routes=description.get("has_routes", False),
        wording=wording_from(description["wording"]) if description.get("wording") else None,
        beams=[Beam(**beam) for beam in description["beams"]],
        choices=[Choices(**choices) for choices in description.get("choices", [])],
        clips={name.removeprefix("clip/"): arrays[name] for name in arrays if name.startswith("clip/")},
        weights=_weights(description.get("weights", []), arrays),
        rounded_beams={
            name: [Beam(**x) for x in beams] for name, beams in description.get("rounded_beams", {}).items()
        },
    )


def _weights(described: list[list[Any]], arrays: store.Arrays) -> list[Weight]:
    return [
        Weight(
            name=name,
            rows=rows,
            width=width,
            form=form,
            quantized=quantized,
            expected=expected,
            lossless=tuple(lossless),
            sums=dict(zip(STORAGES, map(tuple, arrays["weights/sums"][index].tolist()), strict=True)),
            norm=float(arrays["weights/summaries"][index, 0]),
            projections=arrays["weights/summaries"][index, 1:],
        )
        for index, (name, rows, width, form, quantized, expected, lossless) in enumerate(described)
    ]


def load_routes(path: Path) -> Routes | None:
    """Those in a golden, or in a run of the reference with rounded weights."""
    return routes_in(store.load(path, version=FORMAT)[1])
