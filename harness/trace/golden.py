"""The float32 reference's trace, the noise of each precision, and where both came from."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from harness.trace import store
from harness.trace.noise import Noise
from harness.trace.sketch import Floats, Ids, Sketch

FORMAT = 1
FLOAT16_MAX = 65504.0


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One sequence: its input ids, and the reference's sketch at each target position."""

    name: str
    group: str  # "text" (the target is the reference's greedy output), "random" or "long"
    prompt: list[int]
    target: list[int]
    ids: Ids  # where the sketch was taken
    sketch: Sketch
    # The log of the mass inside the compared ids. Engines' own scores count the other ids too.
    inside: Floats
    # How weights rounded to each half precision move the folded sketch.
    shifts: dict[str, Floats] = field(default_factory=dict)
    text: str = ""
    kind: str = "logits"


@dataclass(frozen=True, kw_only=True)
class Beam:
    """The reference's beam search, of a fixed length so that no library's ending rules count."""

    entry: str
    beams: int
    end_id: int  # a token that is never chosen
    tokens: list[int]
    score: float
    margin: float  # the narrowest gap between a beam that was kept and one that was dropped


@dataclass(frozen=True, kw_only=True)
class Facts:
    task: str
    width: int  # ids below this are compared
    embedding_width: int
    tokens: int  # how many of them the tokenizer names
    vocabulary: list[str]  # one digest a slice
    end_ids: list[int]
    special_ids: dict[str, int]
    max_new_tokens: int
    largest_activation: float
    largest_activation_at: str
    unreached: list[str]  # lengths at which the model changes behaviour, and which no entry crosses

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


@dataclass(frozen=True, kw_only=True)
class Golden:
    facts: Facts
    provenance: Provenance
    entries: list[Entry]
    noise: dict[str, Noise]
    beams: list[Beam]

    @cached_property
    def rows(self) -> dict[str, int]:
        return {entry.name: row for row, entry in enumerate(self.entries)}

    @cached_property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(entry.group for entry in self.entries))

    @property
    def positions(self) -> int:
        return sum(len(entry.target) for entry in self.entries)

    def __getitem__(self, name: str) -> Entry:
        return self.entries[self.rows[name]]

    def group(self, name: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.group == name]


def save_golden(golden: Golden, path: Path) -> None:
    entries = golden.entries
    id_type = np.uint16 if golden.facts.width <= 1 << 16 else np.uint32
    arrays: dict[str, Any] = {
        "prompts": np.concatenate([entry.prompt for entry in entries]).astype(np.uint32),
        "targets": np.concatenate([entry.target for entry in entries]).astype(id_type),
        "ids": np.concatenate([entry.ids for entry in entries]).astype(id_type),
        "values": np.concatenate([entry.sketch.values for entry in entries]),
        "inside": np.concatenate([entry.inside for entry in entries]).astype(np.float32),
        "noise_by_sequence": np.stack([noise.by_sequence for noise in golden.noise.values()]),
        "noise_by_slice": np.stack([noise.by_slice for noise in golden.noise.values()]),
    }
    for dtype in entries[0].shifts:
        arrays[f"shift/{dtype}"] = np.concatenate([e.shifts[dtype] for e in entries]).astype(np.float32)
    description = {
        "facts": asdict(golden.facts),
        "provenance": asdict(golden.provenance),
        "entries": [[e.name, e.group, e.kind, len(e.prompt), len(e.target), e.text] for e in entries],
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
                prompt=arrays["prompts"][prompt].tolist(),
                target=arrays["targets"][rows].tolist(),
                ids=ids,
                sketch=Sketch(arrays["values"][rows], ids[:, 0]),
                inside=arrays["inside"][rows],
                shifts={dtype: shift[rows] for dtype, shift in shifts.items()},
            )
        )
    return Golden(
        facts=Facts(**description["facts"]),
        provenance=Provenance(**description["provenance"]),
        entries=entries,
        noise={
            name: Noise(arrays["noise_by_sequence"][index], arrays["noise_by_slice"][index])
            for index, name in enumerate(description["precisions"])
        },
        beams=[Beam(**beam) for beam in description["beams"]],
    )
