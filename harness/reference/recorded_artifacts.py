"""What a golden keeps of an artifact that has passed against the reference, so that it can do without that later."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.core.finding import Finding, Link, Verdict, not_examined, out_of_scope
from harness.core.roundings import Address, AsArtifact
from harness.core.step import Context, step
from harness.golden.golden import Golden
from harness.golden.parts import Part
from harness.reference.step_values import RoundedRun
from harness.support.files import digest
from harness.weights.comparison import TensorComparison
from harness.weights.inspection import Inspection

RECORDED = "recorded"  # stands in an `Address` for the artifact's class, where its stamp is a recorded digest


@dataclass(frozen=True)
class RecordedRun:
    kernels: dict[str, Any]  # as `kernels_of` gives them. It is empty where only the weights were rounded.
    run: RoundedRun


@dataclass(frozen=True)
class RecordedGap:
    """What its check left out. With a name it is a gap, which has to be accepted each time, and otherwise scope."""

    subject: str
    reason: str
    name: str = ""
    advice: str = ""

    def finding(self) -> Finding:
        if not self.name:
            return out_of_scope(self.subject, self.reason)
        return not_examined(self.subject, self.reason, advice=self.advice, gap=self.name)


@dataclass(frozen=True, kw_only=True)
class RecordedArtifact:
    name: str
    digest: str
    entries: int  # that the golden had then
    gaps: list[RecordedGap]
    tokenized: dict[str, list[list[int]]] = field(default_factory=dict)  # each of its tokenizers' ids, for `texts`
    texts: list[str] = field(default_factory=list)
    # Where the reference was run on its weights: those runs, and the largest error of each stored type.
    runs: list[RecordedRun] = field(default_factory=list)
    rounded: dict[str, float] = field(default_factory=dict)
    # What a server can be matched by, and what it is then held to: as `Artifact` has each.
    stored: list[str] = field(default_factory=list)
    weight_bytes: int = 0
    precisions: list[str] = field(default_factory=list)
    has_own_rounding: bool = False
    computes_as_the_reference: bool = False
    kernel_options: list[str] = field(default_factory=list)
    kernels_vary_with: list[str] = field(default_factory=list)

    @property
    def read_back(self) -> AsArtifact:
        return AsArtifact(artifact=Address(RECORDED, self.name, self.digest))

    def run_with(self, rounding: AsArtifact) -> RoundedRun | None:
        return next((each.run for each in self.runs if each.kernels == kernels_of(rounding)), None)


ARTIFACTS = Part[list[RecordedArtifact]]("artifacts", list[RecordedArtifact])


def artifacts_in(golden: Golden) -> list[RecordedArtifact]:
    """Their runs are by entry, so they are of no use once a golden has been given more entries."""
    return [each for each in golden.part(ARTIFACTS) or () if each.entries == len(golden.entries)]


def as_recorded(artifact: RecordedArtifact) -> Inspection:
    """What the weights link has found of it. One tensor stands for all that were rounded to a type."""
    reason = f"it is the recorded {artifact.name}, whose weights passed against the reference"
    tensors = [
        TensorComparison(name=x, rows=1, width=1, dtype=x, error=y, bound=y) for x, y in artifact.rounded.items()
    ]
    finding = Finding("weights", Verdict.PASS, reason, link=Link.WEIGHTS)
    return Inspection({}, finding, tensors, read_back=artifact.read_back)


def kernels_of(rounding: AsArtifact) -> dict[str, Any]:
    """All that tells one run on an artifact's weights from another."""
    plain = vars(replace(rounding, computing=False)) | {"artifact": None}
    return {key: value for key, value in plain.items() if value}


@step
def digest_files(context: Context, files: Sequence[Path], stamp: str) -> str:
    """The SHA-256 of one file, or else a digest of each file's name and SHA-256. `stamp` is for the cache."""
    sums = {}
    for name, file in _named(files):
        total = hashlib.sha256()
        with file.open("rb") as opened:
            while block := opened.read(1 << 26):
                total.update(block)
                context.progress("hashing")
        sums[name] = total.hexdigest()
    return next(iter(sums.values())) if len(sums) == 1 else digest(sums)


def _named(files: Sequence[Path], prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Hidden files and documents are left out: a copy or a checkout has its own."""
    for file in (file for file in files if not file.name.startswith(".") and file.suffix != ".md"):
        yield from (
            _named(sorted(file.iterdir()), f"{prefix}{file.name}/") if file.is_dir() else [(prefix + file.name, file)]
        )
