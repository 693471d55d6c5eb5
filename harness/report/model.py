"""What `report.json` holds."""

import contextlib
import hashlib
import re
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from harness.compare.quality import Quality
from harness.compare.verdict import FaultKind, Finding, Link, SkipCause, Verdict
from harness.support.dtypes import precision_name
from harness.support.errors import INCOMPLETE, HarnessError
from harness.support.files import read_json, write_atomically
from harness.support.spelling import counted

FORMAT = 1


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")


class ProbeResult(Record):
    probe: str
    verdict: Verdict
    reason: str = ""
    where: str = ""
    ratios: dict[str, float] = {}
    used: float | None = None
    kind: FaultKind = FaultKind.NUMBERS
    skip_cause: SkipCause | None = None
    required: bool = False
    link: Link = Link.CONVERSION
    moves_numbers: bool = False
    advice: str = ""

    @model_validator(mode="before")
    @classmethod
    def _link_of_an_older_report(cls, values: Any) -> Any:
        """Older reports name no link for a probe. Two probes have the name of theirs."""
        if isinstance(values, dict) and values.get("probe") in (Link.TOKENIZER, Link.WEIGHTS):
            return {"link": values["probe"]} | values
        return values

    @classmethod
    def of(cls, finding: Finding) -> Self:
        return cls.model_validate(vars(finding))

    def finding(self) -> Finding:
        return Finding(**self.model_dump(exclude={"required"}))


class Unexamined(Record):
    item: str
    reason: str


class TensorError(Record):
    name: str
    error: float | None  # as a share of the reference's norm; none where it could not be read
    bound: float = 0  # the most that its type's rounding makes of that
    wrong: bool = False


class RankResult(Record):
    weight_bytes: int = 0
    split_layers: int = 0
    load_peak_bytes: int = 0  # growth of anonymous memory while loading
    resident_bytes: int = 0  # PSS after the first probe
    device_bytes: int | None = None
    gpu: str | None = None
    load_seconds: float = 0
    probe_seconds: float = 0  # in the engine
    curve: list[tuple[float, int]] = []  # seconds, anonymous bytes
    log: str = ""


class Position(Record):
    place: str
    tokens: list[tuple[str, float, float]]  # the reference's best: text, expected, here
    top: str


class Evidence(Record):
    probe: str
    errors: list[float]  # nats by position; where there are many, the largest of each stretch
    limit: float
    worst: list[Position]


class Texts(Record):
    prompt: str
    expected: list[str]
    actual: list[str]
    parts_at: int | None


class OutputRow(Record):
    """One input's whole output: a text, a label, a score, or an embedding's nearest neighbour."""

    input: str
    reference_output: str | None  # none where only the engine's own front end can make it
    output: str
    expected: str | None = None  # as the user's prompt file has it

    @property
    def changed(self) -> bool:
        return self.reference_output is not None and self.output != self.reference_output


class Effect(Record):
    """What users would see change."""

    what: str  # "outputs", "labels", "rankings" or "nearest neighbours"
    changed: int
    of: int


class Score(Record):
    measure: str  # "chrF", "WER", "accuracy" or "worst cosine"
    against: str  # "reference" or "expected"
    value: float
    # 95%. Against the expected texts, it is that of the difference from the reference's own score.
    interval: tuple[float, float] | None = None
    of_reference: float | None = None


class Cost(Record):
    """A row of `harness compare`."""

    tokens_per_second: float | None = None
    latency: float | None = None  # the median, in seconds
    peak_bytes: int | None = None
    disk_bytes: int | None = None
    scores: list[Score] = []


class Change(Record):
    kind: str
    cell: str
    text: str


class CellResult(Record):
    case: str
    variant: str
    dtype: str
    ranks: int
    device: str
    miniature: bool
    versions: dict[str, str]
    verdict: Verdict
    reason: str

    failed: bool = False  # also true for a pass where a known fault was declared
    skip_cause: SkipCause | None = None
    strict: bool = False  # whether it was run under --strict
    impossible: bool = False  # skipped for a degree that the model can never have
    rehearsed: bool = False  # the engine's multi-GPU code ran on the CPU
    files_only: bool = False  # the model was not run
    where: str = ""
    details: str = ""
    link: str = ""  # the first broken link, for a failed cell
    again: str = ""
    notes: list[str] = []

    backend: str = ""
    case_shown_as: str = ""
    shown_as: str = ""  # the file, the URL or the engine, where no case file gave the variant a name
    server: str = ""  # the kind of server that was asked
    requests: int = 0
    speed: Cost | None = None  # a server's, on the probes' own requests
    file_type: str = ""  # as its users call it, such as Q4_K_M
    is_reference: bool = False  # plain transformers on the reference's own files
    converted: bool = True  # false where the converter itself failed
    recorded_with: dict[str, str] = {}
    stored: list[str] = []
    computed: str = ""
    probes: list[ProbeResult] = []
    checked: dict[str, list[str]] = {}  # the items of the artifact and the reference, by probe
    harmless: dict[str, list[str]] = {}  # by reason
    not_examined: list[Unexamined] = []
    kl: float | None = None
    changed_tokens: float | None = None
    quality: Quality | None = None
    hides_below: float | None = None
    whole_bytes: int = 0
    by_rank: list[RankResult] = []
    seconds: float = 0
    tensors: list[TensorError] = []
    evidence: Evidence | None = None
    texts: list[Texts] = []
    outputs: list[OutputRow] = []
    effect: Effect | None = None
    worst_cosine: float | None = None
    cost: Cost | None = None
    causes: list[str] = []  # as far as they were looked for
    # Rank 0's, relative to the report.
    trace: Annotated[str, Field(pattern=r"^(traces/\w+\.trace)?$")] = ""
    golden: str = ""  # a digest: traces of one golden can be compared

    asked: dict[str, str] = {}  # in a matrix, the versions that this cell stands for
    untestable: str = ""  # in a matrix, what these versions cannot do: "install", "convert" or "run"
    identity: str = ""  # a digest of all that the verdict depends on, for going on after an interruption

    @property
    def place(self) -> tuple[object, ...]:
        return self.case, self.miniature, self.variant, self.dtype, self.ranks, self.device

    @property
    def libraries(self) -> str:
        return ", ".join(f"{axis} {version}" for axis, version in self.asked.items())

    @property
    def subject(self) -> str:
        return (self.case_shown_as or self.case) + (" (miniature)" if self.miniature else "")

    @property
    def name(self) -> str:
        return self.shown_as or self.variant

    @property
    def precision(self) -> str:
        if self.device == "server":
            return self.file_type or (self.dtype if self.computed else "as served")
        return precision_name(self.file_type, self.dtype)

    @property
    def precision_and_ranks(self) -> str:
        return self.precision + (f" on {self.ranks} ranks" if self.ranks > 1 else "")

    @property
    def title(self) -> str:
        ranks = f"{self.ranks} ranks" + (", with the CPU standing in for GPUs" if self.rehearsed else "")
        name = self.name if self.name == self.precision else f"{self.name} ({self.precision})"
        parts = (self.subject, name, ranks if self.ranks > 1 else "", self.libraries)
        return " · ".join(filter(None, parts))

    @property
    def variant_and_dtype(self) -> str:
        return self.name if self.precision.lower() in self.name.lower() else f"{self.name} {self.precision}"

    @property
    def explain(self) -> str:
        """The command that looks for this cell's cause."""
        explained, count = re.subn(r"^harness (run|check) ", "harness explain ", self.again.replace(" --static", ""))
        return explained if count and self.is_broken and not self.server else ""

    @property
    def is_broken(self) -> bool:
        return self.verdict.is_fault and self.verdict is not Verdict.OVER_LIMIT

    @property
    def ran(self) -> bool:
        return self.verdict is not Verdict.SKIP

    @property
    def findings(self) -> list[Finding]:
        return [probe.finding() for probe in self.probes]

    @property
    def broken_links(self) -> set[Link]:
        return {probe.link for probe in self.probes if probe.verdict.is_fault}

    @property
    def left_out(self) -> list[ProbeResult]:
        """The probes that apply to this cell and did not run."""
        skips = [probe for probe in self.probes if probe.verdict is Verdict.SKIP]
        return [probe for probe in skips if probe.skip_cause is not SkipCause.NOT_APPLICABLE] if self.ran else []

    @property
    def in_part(self) -> bool:
        """Whether a required probe did not run, or an item was not examined."""
        return self.ran and (bool(self.not_examined) or any(probe.required for probe in self.left_out))

    @property
    def under_test(self) -> bool:
        """False for the reference itself: whole, and under the libraries that are installed."""
        return not self.is_reference or self.ranks > 1 or bool(self.asked)

    @property
    def shown_error(self) -> float | None:
        """Beside a fault of another kind, an error within the limit would read as its cause."""
        is_beside_the_point = self.verdict is not Verdict.PASS and (self.used or 0) <= 1
        return None if is_beside_the_point else self.used

    @property
    def used(self) -> float | None:
        return max((probe.used for probe in self.probes if probe.used is not None), default=None)


class Report(Record):
    format: int = FORMAT
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    exit_status: int = INCOMPLETE
    finished: bool = True
    changes: list[Change] | None = None  # none where there was no earlier run to compare with
    incomplete: list[str] = []  # why not all that was asked for ran
    errors: list[str] = []  # wrong calls, case files or installations
    notes: list[str] = []
    cells: list[CellResult] = []

    def tally(self) -> str:
        counts = Counter("failed" if cell.failed else cell.verdict.value for cell in self.cells)
        known = f", {counted(counts['xfail'], 'known fault')}" if counts["xfail"] else ""
        in_part = sum(x.verdict is Verdict.PASS and x.in_part for x in self.cells)
        partly = f" ({in_part} only in part)" if in_part else ""
        return f"{counts['pass']} passed{partly}, {counts['failed']} failed{known}, {counts['skip']} skipped"


def save_report(report: Report, folder: Path) -> None:
    write_atomically(folder / "report.json", report.model_dump_json() + "\n")


def keep_trace(trace: Path, folder: Path) -> str:
    """Named by its content, so that it never replaces a trace that an earlier report still names."""
    content = trace.read_bytes()
    name = f"traces/{hashlib.sha256(content).hexdigest()[:24]}.trace"
    write_atomically(folder / name, content)
    return name


def drop_other_traces(reports: list[Report], folder: Path) -> None:
    named = {folder / cell.trace for report in reports for cell in report.cells}
    for path in set(folder.glob("traces/*.trace")) - named:
        # A newer one belongs to a run that is still going on.
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < min(report.created for report in reports).timestamp():
                path.unlink()


def load_report(path: Path) -> Report:
    path = path / "report.json" if path.is_dir() else path
    if not path.is_file():
        raise HarnessError(f"There is no report {path}.")
    values = read_json(path)
    found = values.get("format") if isinstance(values, dict) else None
    if not isinstance(found, int):
        raise HarnessError(f"{path} is not a report: it has no format number.")
    if found > FORMAT:
        raise HarnessError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade it.")
    try:
        return Report.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise HarnessError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
