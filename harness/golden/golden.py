"""A golden: the float32 reference's output, each precision's noise, where both came from, and the checks' parts."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.golden import store
from harness.golden.declared import DECLARED, Declared
from harness.golden.migrate import migrate
from harness.golden.noise import Noise, is_stored_only, stored_type
from harness.golden.parts import Packed, Part, load_parts, parts_in, stored_parts, unpack
from harness.golden.routes import ROUTES, Routes
from harness.golden.sketch import TOP_COLUMNS, Floats, Ids, Sketch

T = TypeVar("T")

FORMAT = 6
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
    image: str = ""  # the same, for an image encoder
    text: str = ""
    audio_file: str = ""  # the user's file that the clip is a window of
    starts_at: float = 0  # seconds into that file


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


class BeamSearch:
    """The capability to search with beams. A driver offers it for an engine that does."""


BEAMS = Part[list[Beam]](
    "beams",
    list[Beam],
    wanted_by=BeamSearch,
    applies=lambda golden, _: golden.facts.task in ("decoder", "encoder-decoder"),
)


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


@dataclass(frozen=True)
class LengthLimit:
    """A length at which a model changes its behaviour."""

    name: str
    length: int
    long_cap: int = 0  # the one with which a probe would cross it, if the model takes such an input

    WINDOW, ROPE, BUCKET = "sliding window", "original RoPE length", "farthest relative bucket"

    def __str__(self) -> str:
        return f"the {self.name} of {self.length:,} tokens"


@dataclass(frozen=True, kw_only=True)
class Facts:
    task: str
    end_ids: list[int]
    special_ids: dict[str, int]
    max_new_tokens: int
    prefix: list[int] = field(default_factory=list)
    audio_shape: list[int] = field(default_factory=list)
    # Of an image encoder: the shape of its input, and each channel's mean and then its spread, in levels.
    image_shape: list[int] = field(default_factory=list)
    image_scale: list[float] = field(default_factory=list)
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
    unreached: list[LengthLimit] = field(default_factory=list)  # no entry crosses these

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
    not_recorded: list[str] = field(default_factory=list)  # parts of a fingerprint that the golden has nothing of


@dataclass(frozen=True, kw_only=True)
class Golden:
    facts: Facts
    provenance: Provenance
    entries: list[Entry]
    noise: dict[str, Noise]
    choices: list[Choices] = field(default_factory=list)
    # Samples or pixels, not files: decoders and resamplers differ between machines by more than float32's noise.
    clips: dict[str, NDArray[np.int16]] = field(default_factory=dict)
    rounded_beams: dict[str, list[Beam]] = field(default_factory=dict)  # with the weights of each of the `shifts`
    parts: Mapping[str, Packed] = field(default_factory=dict)

    def part(self, part: Part[T]) -> T | None:
        """The part's value. It is None where the golden lacks the part, or where there was nothing to record."""
        if (packed := self.parts.get(part.name)) is None:
            return None
        if packed.unpacked is None:
            packed.unpacked = part.unpack(packed)
        value: T | None = packed.unpacked
        return value

    def with_part(self, part: Part[T], value: T | None) -> "Golden":
        return replace(self, parts={**self.parts, part.name: part.pack(value)})

    # Limits and artifacts read these three parts too, beside the checks that own them.

    @property
    def beams(self) -> list[Beam]:
        return self.part(BEAMS) or []

    @property
    def routes(self) -> Routes | None:
        return self.part(ROUTES)

    @property
    def declared(self) -> Declared:
        return self.part(DECLARED) or Declared()

    @property
    def is_seeded(self) -> bool:
        """Whether the reference has seeded weights, and so knows no words."""
        return "architecture" in self.provenance.fingerprint

    @cached_property
    def rows(self) -> dict[str, int]:
        return {entry.name: row for row, entry in enumerate(self.entries)}

    @cached_property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(entry.group for entry in self.entries))

    @property
    def positions(self) -> int:
        return sum(len(entry.target) for entry in self.entries)

    def longest(self, names: Iterable[str]) -> int:
        """The most tokens that the model is given for one of these entries."""

        def length(entry: Entry) -> int:
            is_one_sequence = self.facts.task in ("decoder", "speech")
            return 0 if entry.image else len(entry.prompt) + (len(entry.target) if is_one_sequence else 0)

        return max((length(self[name]) for name in names), default=0)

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


@dataclass(frozen=True)
class GoldenFiles:
    """Where a worker finds a golden. Only the digest is part of a step's key."""

    digest: str
    path: Path = field(compare=False)
    parts: tuple[Path, ...] = field(default=(), compare=False)  # those that were recorded later

    def load(self) -> Golden:
        golden = load_golden(self.path)
        return replace(golden, parts={**golden.parts, **{k: v for x in self.parts for k, v in load_parts(x).items()}})


def save_golden(golden: Golden, path: Path) -> None:
    entries, (parts, arrays) = golden.entries, stored_parts(golden.parts)
    id_type = np.uint16 if golden.facts.width <= 1 << 16 else np.uint32
    arrays |= {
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
        arrays["noise_by_router"] = np.array(by_router, np.float32)
    description = {
        "facts": asdict(golden.facts),
        "provenance": asdict(golden.provenance),
        "entries": list(map(_described, entries)),
        "choices": [asdict(choices) for choices in golden.choices],
        "precisions": list(golden.noise),
        "rounded_beams": {name: [asdict(beam) for beam in beams] for name, beams in golden.rounded_beams.items()},
        "parts": parts,
    }
    store.save(path, version=FORMAT, description=description, arrays=arrays)


def _described(entry: Entry) -> dict[str, Any]:
    """An entry's input, with lengths in the place of its ids, and without the fields that are empty."""
    given = {name: value for name in Input.__dataclass_fields__ if (value := getattr(entry, name))}
    return given | {"prompt": len(entry.prompt), "target": len(entry.target)}


def load_golden(path: Path) -> Golden:
    description, arrays = migrate(*store.load(path, version=FORMAT))
    shifts = {name.removeprefix("shift/"): arrays[name] for name in arrays if name.startswith("shift/")}
    entries = []
    prompt = rows = slice(0, 0)
    for given in description["entries"]:
        prompt = slice(prompt.stop, prompt.stop + given["prompt"])
        rows = slice(rows.stop, rows.stop + given["target"])
        ids = arrays["ids"][rows].astype(np.int64)
        entries.append(
            Entry(
                **given | {"prompt": arrays["prompts"][prompt].tolist(), "target": arrays["targets"][rows].tolist()},
                ids=ids,
                sketch=Sketch(arrays["values"][rows], ids[:, 0]),
                inside=arrays["inside"][rows],
                shifts={dtype: shift[rows] for dtype, shift in shifts.items()},
            )
        )
    noises = [arrays[name] for name in ("noise_by_sequence", "noise_by_slice", "noise_by_router") if name in arrays]
    return Golden(
        facts=unpack(Facts, description["facts"], {}),
        provenance=Provenance(**description["provenance"]),
        entries=entries,
        noise={name: Noise(*(x[index] for x in noises)) for index, name in enumerate(description["precisions"])},
        choices=[Choices(**choices) for choices in description["choices"]],
        clips={name.removeprefix("clip/"): arrays[name] for name in arrays if name.startswith("clip/")},
        rounded_beams=unpack(dict[str, list[Beam]], description["rounded_beams"], {}),
        parts=parts_in(description["parts"], arrays),
    )
