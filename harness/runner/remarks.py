"""What a result says beyond its verdict: known faults, the command to run it again, and staging."""

import shlex
from collections.abc import Sequence

from harness import registry
from harness.case.schema import KnownFault
from harness.compare.faults import Declaration, distinct_faults, unexcused
from harness.compare.inventory import SETTINGS
from harness.compare.judge import SUBTLE_FAULT
from harness.compare.verdict import Finding, Verdict
from harness.engine import RUNTIME
from harness.report.model import CellResult, RankResult
from harness.report.text import SEE, SEEN
from harness.runner.options import DEFAULT_TIMEOUT, Settings
from harness.runner.plan import CellKey
from harness.runner.prepare import Prepared
from harness.support.dtypes import AS_SERVED
from harness.support.spelling import size

# A rank that stages less than this beyond its share cannot be told from a process's own overhead.
_STAGING_VISIBLE = 64 << 20
_STAGING_SHARE = 0.95


def apply_known_faults(result: CellResult, faults: Sequence[KnownFault], fresh: Sequence[Finding] = ()) -> None:
    """Only the very fault that is declared is excused. A pass means the declaration is out of date."""
    converting = {engine.installation.package for engine in registry.engines().values() if engine.converter}
    versions = result.versions | {f"{name}.{RUNTIME}": x for name, x in result.versions.items() if name in converting}
    dtype, ranks, device = result.dtype, result.ranks, result.device
    declared = [x for x in faults if x.holds_for(dtype=dtype, ranks=ranks, device=device, versions=versions)]
    if not declared and {x.probe for x in result.findings if x.verdict.is_fault} == {SETTINGS}:
        # A wrong setting is in every dtype, and a case may have declared it only where its output showed it.
        in_any_dtype = (x.model_copy(update={"dtypes": []}) for x in faults if x.verdict == "drift")
        declared = [x for x in in_any_dtype if x.holds_for(dtype=dtype, ranks=ranks, device=device, versions=versions)]
    if result.failed and not declared and (absent := sorted({x for f in faults for x in f.versions} - versions.keys())):
        hint = f"The known fault is declared for {', '.join(absent)}, which this variant does not use."
        result.where = f"{result.where} {hint}".lstrip()
    if not declared or result.verdict is Verdict.SKIP:
        return
    fault = next((fault for fault in declared if result.verdict.is_declared_by(Verdict(fault.verdict))), None)
    too_coarse = (result.hides_below or 0) > SUBTLE_FAULT and not any(fault.dtypes for fault in declared)
    declarations = [Declaration(Verdict(x.verdict), x.probes) for x in declared]
    if fault and (other := unexcused(result.findings, declarations, fresh)):
        result.reason = f"{other[0].reason} [{other[0].probe}]; the case's known fault does not cover that"
        result.where = other[0].where
    elif fault:
        seen = [f"{x.worst.reason} [{x.worst.probe}]" for x in distinct_faults(result.findings)] or [result.reason]
        result.notes += [*(f"{SEEN}{each}." for each in seen), *([SEE + fault.link] if fault.link else [])]
        result.verdict, result.failed, result.reason = Verdict.XFAIL, False, f"known {fault.verdict}: {fault.reason}"
    elif result.verdict is Verdict.PASS and too_coarse and result.computed != "float32":
        result.notes.append("The case's known fault does not show here, which this precision's rounding may explain.")
    else:
        outcome = "it passed; narrow the declaration's `versions`" if result.verdict is Verdict.PASS else result.reason
        result.failed, result.reason = True, f"the case declares {declared[0].verdict}, but {outcome}"


def again(prepared: Prepared, cell: CellKey, settings: Settings, matrix_options: Sequence[str]) -> str:
    case = prepared.reference.case
    words = ["harness", "matrix" if matrix_options else case.command[0], *case.command[1:], *matrix_options]
    if case.has_file or len(case.variants) > 1:
        words += ["--variants", cell.variant]
    # The key of a quantized file's cell is not its type, and would only puzzle.
    is_only_a_key = prepared.targets[cell.variant].type_name and not (case.has_file or settings.dtypes)
    if cell.dtype != AS_SERVED and not is_only_a_key:
        words += ["--dtypes", cell.dtype]
    if cell.ranks > 1:
        words += ["--ranks", str(cell.ranks)]
    if prepared.reference.miniature:
        words.append("--miniature")
    if settings.device != "auto":
        words += ["--device", settings.device]
    if settings.timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", f"{settings.timeout:g}"]
    if settings.max_memory:
        words += ["--max-memory", f"{settings.max_memory / (1 << 30):.6g}GiB"]
    if settings.goldens:
        words += ["--goldens", str(settings.goldens)]
    return shlex.join(words)


def staging_note(ranks: Sequence[RankResult], whole: int) -> list[str]:
    peaks = [rank.load_peak_bytes for rank in ranks]
    if len(ranks) == 1 or whole - ranks[0].weight_bytes < _STAGING_VISIBLE or min(peaks) < _STAGING_SHARE * whole:
        return []
    return [
        f"Every rank stages a whole copy while it loads: it peaks at {size(max(peaks))}, to keep "
        f"{size(ranks[0].weight_bytes)}. That is {size(sum(peaks))} of host memory at {len(ranks)} ranks, and "
        f"{size(2 * sum(peaks))} at {2 * len(ranks)}."
    ]
