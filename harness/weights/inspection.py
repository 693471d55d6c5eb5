"""What the weights link has found of an artifact. A cell's limit follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.core.finding import Finding, Verdict
from harness.core.roundings import AsArtifact
from harness.weights.by_checksum import Recipe
from harness.weights.comparison import TensorComparison


@dataclass(frozen=True)
class Inspection:
    non_finite: dict[str, int] = field(default_factory=dict)
    finding: Finding | None = None
    tensors: Sequence[TensorComparison] = ()
    # There are two ways to give the reference the artifact's weights: to round its own alike, or to read them back.
    recipe: Recipe | None = None
    read_back: AsArtifact | None = None
    uniform_in: Sequence[str] = ()  # the stored types for which goldens record this very recipe
    lacks_checksums: bool = False  # the golden has none, and the reference is not here

    @property
    def was_attempted(self) -> bool:
        """Whether the artifact has weights that an engine knows how to read."""
        return self.finding is not None or bool(self.non_finite)

    @property
    def was_checked(self) -> bool:
        return self.finding is not None and self.finding.verdict is not Verdict.SKIP

    @property
    def may_be_read_back(self) -> bool:
        """On weights that are wrong, the artifact would vouch for itself."""
        return self.finding is not None and (bool(self.finding.in_doubt) or not self.finding.verdict.is_fault)

    @property
    def has_stand_ins(self) -> bool:
        """Whether some rounded tensors could not be read, so that the reference has noise in their place."""
        return any(x.is_unread_and_rounded for x in self.tensors)
