"""What `report.json` holds."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    WrapSerializer,
)

from harness.compare.quality import Quality
from harness.core.conclude.conclusion import Conclusion
from harness.core.finding import Finding, Link, Probe, SkipCause, Verdict
from harness.core.instance import RankUsage
from harness.core.parallel import Layout, Parallel
from harness.report.exhibits import Cost, Effect, ErrorPlot, LayerPlot, OutputRow, Pixels, TensorError, Texts
from harness.report.migrate import LAYOUT, migrate
from harness.support.errors import INCOMPLETE, HarnessError
from harness.support.files import read_json, write_atomically
from harness.support.spelling import counted

FORMAT = 1  # of the documented fields, which have only ever been added to. `layout` counts changes to the others.
_OF_A_PROBE = [each.name for each in fields(Probe) if each.name != "name"]


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")


def _from_one_table(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    probe = {key: stored[key] for key in _OF_A_PROBE if key in stored} | {"name": stored.get("probe")}
    return stored | {"subject": stored.get("probe"), "probe": probe}


def _as_one_table(finding: Finding, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
    stored = serialize(finding)
    probe = stored.pop("probe")
    return {"probe": stored.pop("subject"), **stored, **{key: probe[key] for key in _OF_A_PROBE}}


# A probe's finding, with its messages in words. It is stored as one table, whose `probe` is the probe's name.
StoredFinding = Annotated[Finding, BeforeValidator(_from_one_table), WrapSerializer(_as_one_table)]


class Unexamined(Record):
    item: str
    reason: str
    never_asked: bool = False  # the run ended before any of its probes
    waits: bool = False  # for an earlier step, which a fault may have spoilt
    name: str = ""  # for --accept
    advice: str = ""  # how to have it examined
    accepted: bool = False


class KnownFaultSeen(Record):
    reason: str  # as the case declares it
    seen: list[str]
    link: str = ""


@dataclass(frozen=True, kw_only=True)
class RankResult(RankUsage):
    weight_bytes: int = 0
    split_layers: int = 0


class Attempt(StrEnum):
    """A kind of cure."""

    FIX = "fix"  # a corrected copy
    CONVERSION = "conversion"  # a fresh one
    WORKAROUND = "workaround"  # another way to run it


class Cure(Record):
    attempt: Attempt
    text: str
    command: str = ""
    is_tested: bool  # the checks that had failed were run again with it, and passed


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

    parallel: Parallel | None = None  # none on one rank
    failed: bool = False  # also true for a pass where a known fault was declared
    skip_cause: SkipCause | None = None
    strict: bool = False  # whether it was run under --strict
    rehearsed: bool = False  # the engine's multi-GPU code ran on the CPU
    files_only: bool = False  # the model was not run
    where: str = ""
    details: str = ""
    summary: str = ""  # the reason, without the name of its probe
    cause: int | None = None  # the index of the probe that the reason tells of
    tests: Link = Link.CONVERSION  # the link that its output tests
    link: str = ""  # for a failed cell: the first broken link of the chain, or several that no cell tells apart
    suspects: list[Link] = []  # those, or the part of the files in which the fault was found
    known_fault: KnownFaultSeen | None = None
    again: str = ""  # the command that runs it again
    explain: str = ""  # the command that looks for its cause
    notes: list[str] = []
    clues: list[str] = []  # those of the notes that belong beside a failure

    backend: str = ""
    case_shown_as: str = ""
    shown_as: str = ""  # the file, the URL or the engine, where no case file gave the variant a name
    target: str = ""  # that file's whole path, or that URL
    is_users: bool = False  # the harness has not made its files
    server: str = ""  # the kind of server that was asked
    requests: int = 0
    speed: Cost | None = None  # a server's, on the probes' own requests
    precision: str = ""  # for people, such as "Q4_K_M in float32"
    file_type: str = ""  # as its users call it, such as Q4_K_M
    is_reference: bool = False  # plain transformers on the reference's own files
    converted: bool = True  # false where the converter itself failed
    recorded_with: dict[str, str] = {}
    stored: list[str] = []
    computed: str = ""
    probes: list[StoredFinding] = []
    checked: dict[str, list[str]] = {}  # the items of the artifact and the reference, by probe
    harmless: dict[str, list[str]] = {}  # by reason
    not_examined: list[Unexamined] = []  # the gaps: what can change the output
    out_of_scope: dict[str, list[str]] = {}  # by reason: what the target does not offer, or the user left out
    longest_input: int = 0  # in tokens
    is_too_large: bool = False  # it was skipped for want of memory
    is_a_named_kind: bool = False  # `parallel` or --parallel has asked for its kind of parallelism
    may_be_skipped: bool = False  # the user has accepted that it does not run
    quality: Quality | None = None
    hides_below: float | None = None
    whole_bytes: int = 0
    by_rank: list[RankResult] = []
    seconds: float = 0
    tensors: list[TensorError] = []
    evidence: ErrorPlot | None = None
    pixels: list[Pixels] = []
    texts: list[Texts] = []
    outputs: list[OutputRow] = []
    effect: Effect | None = None
    worst_cosine: float | None = None
    cost: Cost | None = None
    causes: list[str] = []  # as far as they were looked for
    ruled_out: list[str] = []  # where none was found
    by_layer: LayerPlot | None = None
    cure: Cure | None = None
    tried: list[Attempt] = []  # in vain
    suggestion: str = ""  # what its cause calls for, where no cure was tried
    # Rank 0's, relative to the report.
    trace: Annotated[str, Field(pattern=r"^(traces/\w+\.trace)?$")] = ""
    golden: str = ""  # a digest: traces of one golden can be compared

    asked: dict[str, str] = {}  # in a matrix, the versions that this cell stands for
    untestable: str = ""  # in a matrix, what these versions cannot do: "install", "convert" or "run"
    identity: str = ""  # a digest of all that the verdict depends on, for going on after an interruption

    @property
    def layout(self) -> Layout:
        return Layout(self.ranks, self.parallel)

    @property
    def id(self) -> str:
        return f"{self.variant}-{self.dtype}-{self.layout.id}"

    @property
    def place(self) -> tuple[object, ...]:
        return self.case, self.miniature, self.variant, self.dtype, self.layout, self.device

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
    def precision_and_ranks(self) -> str:
        return self.precision + (f" on {self.layout}" if self.ranks > 1 else "")

    @property
    def title(self) -> str:
        return self.title_in(self.precision)

    def title_in(self, precision: str) -> str:
        ranks = str(self.layout) + (", with the CPU standing in for GPUs" if self.rehearsed else "")
        name = self.name if self.name == precision else f"{self.name} ({precision})"
        parts = (self.subject, name, ranks if self.ranks > 1 else "", self.libraries)
        return " · ".join(filter(None, parts))

    @property
    def variant_and_dtype(self) -> str:
        return self.name if self.precision.lower() in self.name.lower() else f"{self.name} {self.precision}"

    @property
    def is_broken(self) -> bool:
        return self.verdict.breaks_a_link

    @property
    def ran(self) -> bool:
        return self.verdict is not Verdict.SKIP

    @property
    def is_impossible(self) -> bool:
        """Whether it was skipped for a number of ranks that the model can never have."""
        return self.skip_cause is SkipCause.NOT_APPLICABLE

    @property
    def kl(self) -> float | None:
        return self.quality.kl if self.quality else None

    @property
    def changed_tokens(self) -> float | None:
        return self.quality.changed_tokens if self.quality else None

    @property
    def broken_links(self) -> set[Link | None]:
        return {probe.link for probe in self.probes if probe.verdict.is_fault}

    def conclusion(self) -> Conclusion:
        """What the cells behind it in the chain of links are told of it."""
        return Conclusion(verdict=self.verdict, findings=self.probes)

    @property
    def is_inconclusive(self) -> bool:
        return self.verdict is Verdict.INCONCLUSIVE

    @property
    def accepted(self) -> list[str]:
        """The names of the gaps that it passes in spite of."""
        return list(dict.fromkeys(gap.name for gap in self.not_examined if gap.accepted))

    @property
    def under_test(self) -> bool:
        """False for the reference itself: whole, and under the libraries that are installed."""
        return not self.is_reference or self.ranks > 1 or bool(self.asked)

    @property
    def shown_error(self) -> float | None:
        """Beside a fault of another kind, an error within the limit would read as its cause."""
        is_beside_the_point = self.verdict not in (Verdict.PASS, Verdict.INCONCLUSIVE) and (self.used or 0) <= 1
        return None if is_beside_the_point else self.used

    @property
    def used(self) -> float | None:
        return max((probe.used for probe in self.probes if probe.used is not None), default=None)


class Report(Record):
    format: int = FORMAT
    layout: int = LAYOUT
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    exit_status: int = INCOMPLETE
    finished: bool = True
    changes: list[Change] | None = None  # none where there was no earlier run to compare with
    incomplete: list[str] = []  # why not all that was asked for ran
    errors: list[str] = []  # usage errors, and wrong case files or installations
    notes: list[str] = []
    cells: list[CellResult] = []

    def tally(self) -> str:
        counts = Counter("failed" if cell.failed else cell.verdict.value for cell in self.cells)
        known = f", {counted(counts['xfail'], 'known fault')}" if counts["xfail"] else ""
        unsure = f", {counts['inconclusive']} inconclusive" if counts["inconclusive"] else ""
        return f"{counts['pass']} passed, {counts['failed']} failed{unsure}{known}, {counts['skip']} skipped"


def link_text(suspects: Sequence[Link]) -> str:
    return f"{' or '.join(suspects)}, not separated" if len(suspects) > 1 else "".join(suspects)


def save_report(report: Report, folder: Path) -> None:
    write_atomically(folder / "report.json", report.model_dump_json() + "\n")


def keep_trace(content: bytes, folder: Path) -> str:
    """A trace is named by its content, so that it never replaces one that an earlier report still names."""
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
        return Report.model_validate(migrate(values))
    except ValidationError as error:
        first = error.errors()[0]
        raise HarnessError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise HarnessError(f"{path} is damaged: its cells are not those of any report ({error!r}).") from error
