"""What checks measure for a report, beside their findings. Workers import it, so it takes no pydantic."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TensorError:
    name: str
    error: float | None  # as a share of the reference's norm; none where it could not be read
    bound: float = 0  # the most that its type's rounding makes of that
    wrong: bool = False


class TensorErrors(list[TensorError]):
    """Those of one artifact."""


@dataclass(frozen=True, kw_only=True)
class Position:
    place: str
    tokens: list[tuple[str, float, float]]  # the reference's best: text, expected, here
    top: str


@dataclass(frozen=True, kw_only=True)
class ErrorPlot:
    probe: str
    errors: list[float]  # nats by position; where there are many, the largest of each stretch
    limit: float
    worst: list[Position]


@dataclass(frozen=True, kw_only=True)
class LayerPlot:
    """The error at each point of the forward pass, as a share of the reference's values there."""

    measure: str  # what the errors are of
    places: list[str]
    errors: list[float]
    noises: list[float]
    multiple: float  # of the noise, past which a module differs


@dataclass(frozen=True, kw_only=True)
class Pixels:
    """One tile as the reference has it and as the engine does. Each picture is a PNG file in a data URL."""

    name: str
    expected: str
    actual: str
    difference: str
    magnified: int  # the factor of the difference


class PixelExhibits(list[Pixels]):
    """Those of one cell."""


@dataclass(frozen=True, kw_only=True)
class Texts:
    prompt: str
    expected: list[str]
    actual: list[str]
    parts_at: int | None


@dataclass(frozen=True, kw_only=True)
class OutputRow:
    """One input's whole output: a text, a label, a score, or an embedding's nearest neighbour."""

    input: str
    reference_output: str | None  # none where only the engine's own front end can make it
    output: str
    expected: str | None = None  # as the user's prompt file has it

    @property
    def changed(self) -> bool:
        return self.reference_output is not None and self.output != self.reference_output


@dataclass(frozen=True, kw_only=True)
class Effect:
    """What users would see change."""

    what: str  # "outputs", "labels", "labellings", "answers", "rankings" or "nearest neighbours"
    changed: int
    of: int


@dataclass(frozen=True)
class Outputs:
    """What a cell's users would see, beside the reference's."""

    rows: list[OutputRow] = field(default_factory=list)
    effect: Effect | None = None
    worst_cosine: float | None = None
    texts: list[Texts] = field(default_factory=list)

    @property
    def measures(self) -> dict[str, float]:
        """By the keys of a case's `limits`."""
        changed = {"changed_outputs": self.effect.changed / self.effect.of} if self.effect and self.effect.of else {}
        return changed | ({} if self.worst_cosine is None else {"min_cosine": self.worst_cosine})


@dataclass(frozen=True, kw_only=True)
class Score:
    measure: str  # "chrF", "WER", "accuracy" or "worst cosine"
    against: str  # "reference" or "expected"
    value: float
    # 95%. Against the expected texts, it is that of the difference from the reference's own score.
    interval: tuple[float, float] | None = None
    of_reference: float | None = None


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A row of `harness compare`."""

    tokens_per_second: float | None = None
    latency: float | None = None  # the median, in seconds
    peak_bytes: int | None = None
    disk_bytes: int | None = None
    scores: list[Score] = field(default_factory=list)
