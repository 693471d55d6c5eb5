"""A result in plain words: whether it is the same model, and what to do if it is not."""

import json
from collections.abc import Sequence

from harness.core.conclude.faults import distinct_faults
from harness.core.finding import LINKS_IN_FILES, FaultKind, Finding, Link, SkipCause, Verdict
from harness.report.model import Attempt, CellResult

VERDICTS = {
    Verdict.OOM: "it ran out of memory",
    Verdict.DEGENERATE: "its output is empty, stuck or not finite",
    Verdict.TP_DRIFT: "it goes wrong when it is split over ranks",
    Verdict.DRIFT: "its numbers, weights or settings are not the reference's",
    Verdict.MISMATCH: "the tokens that it takes or gives are not the reference's",
    Verdict.OVER_LIMIT: "it is past a limit on quality",
    Verdict.INCONCLUSIVE: "no fault was found, but something that can change its output was not examined",
    Verdict.XFAIL: "a fault that the case file declares as known",
}
_OTHER_RELEASE = (
    "Try another release of the converter or of the engine. If the newest has the fault too, report it to their makers."
)
_HARNESS_FIX = "Run `harness fix` on it, which writes a copy with the reference's settings, tokenizer and side files."
_TRIED = {
    Attempt.FIX: "No setting that `harness fix` can write corrects it.",
    Attempt.CONVERSION: "A fresh conversion of the reference fails too.",
}
_OTHER_PRECISION = "Serve it in another precision, or try another release of the engine."
# By link: what that says of the model, and what to do.
_LINKS = {
    "reference": (
        "The reference itself has changed: this transformers no longer gives the output that was recorded.",
        "Go back to the transformers that recorded it. If the change is right, run `harness record`.",
    ),
    "weights": (
        "This is not the same model: its weights are not the reference's.",
        "See that the reference is the model that it was made from, and that the files were copied whole. "
        "Then try another release of the tool that made it.",
    ),
    "tokenizer": (
        "This will not answer as the reference does: text reaches it as other tokens.",
        _OTHER_RELEASE,
    ),
    "settings": (
        "This will not answer as the reference does: its settings differ from the reference's.",
        _OTHER_RELEASE,
    ),
    "conversion": ("This is not the same model: even in float32 its output is not the reference's.", _OTHER_RELEASE),
    "graph": (
        "This is not the same model: it has the reference's weights, and computes something else with them.",
        _OTHER_RELEASE,
    ),
    "precision": ("It is the same model in float32, but not in this precision.", _OTHER_PRECISION),
    "kernels": ("Its weights are right, and it is the same model in float32, but not as you run it.", _OTHER_PRECISION),
    "sharding": (
        "It is the same model on one rank, but not when it is split over several.",
        "Serve it on one rank or in another kind of parallelism, or try another release of the engine.",
    ),
    "request": ("This server does not treat a request, or its answer, as the reference does.", ""),
    "model": (
        "This server does not compute what the reference does.",
        "Compare its flags with the reference's settings, and try another release of the server.",
    ),
    "images": ("It will not treat an image as the reference does.", _OTHER_RELEASE),
    "serving": ("This server's answer depends on how it is asked.", "Try another release of the server."),
}
_UNFINISHED = {
    Verdict.OOM: ("it ran out of memory", "Give it more memory or more ranks. `harness plan` says how much it needs."),
    Verdict.HANG: ("it stopped making progress", "If it is only slow, raise --timeout. Otherwise try another release."),
    Verdict.CRASH: ("it crashed", "Fix what the error names, or try another release of the engine."),
}


def leading_fault(cell: CellResult) -> Finding | None:
    faults = distinct_faults(cell.probes)
    return faults[0].worst if faults else None


def verdict_on_failure(cell: CellResult) -> tuple[str, str]:
    """Whether it is the same model, and what to do."""
    suspects, fault = cell.suspects, leading_fault(cell)
    has_right_numbers = cell.used is not None and cell.used <= 1
    if not cell.verdict.is_fault:
        return "No fault was found, but the case file expects one.", "Remove or narrow the variant's `xfail`."
    if cell.verdict is Verdict.OVER_LIMIT:
        is_faithful = has_right_numbers and all(gap.accepted for gap in cell.not_examined)
        start = "It is faithful to the reference, but its rounding costs more" if is_faithful else "It is further off"
        return (
            f"{start} than the limit on quality allows.",
            "Use a type with more bits, or raise the limit. `harness compare` sets several files side by side.",
        )
    if not cell.converted:
        return "There is no model to check: the converter failed.", "Try another release of the converter."
    if cell.verdict in _UNFINISHED and (not fault or fault.kind is not FaultKind.FILES):
        what, advice = _UNFINISHED[cell.verdict]
        return f"It is not known whether this is the same model: {what}.", advice
    if fault and fault.kind is FaultKind.FILES and fault.verdict is Verdict.DEGENERATE:
        advice = "See whether the files were copied whole, and look for an overflow in the step that made them."
        return "This is not the same model: it is damaged, with NaN or infinity in its weights.", advice
    if len(suspects) != 1 or suspects[0] not in _LINKS:
        return (
            f"This is not the same model. The fault lies in its {' or '.join(suspects)}.",
            "Run it in float32 on one rank, to tell which.",
        )
    said, advice = _LINKS[suspects[0]]
    if (count := len(distinct_faults(cell.probes))) > 1 and cell.tests is Link.MODEL:
        said += f" It has {count} faults."
    if suspects == [Link.TOKENIZER]:
        said += " Given the right tokens, no fault shows in its numbers." if has_right_numbers else ""
    if suspects == [Link.IMAGES]:
        probes = json.dumps([x.subject for x in cell.probes if x.verdict.is_fault and x.link is Link.IMAGES])
        advice += (
            f' To go on with it, declare xfail = {{ verdict = "{cell.verdict}", probes = {probes}, reason = "…" }}.'
        )
    if cell.is_users and cell.tests is not Link.MODEL and suspects[0] in (Link.TOKENIZER, Link.SETTINGS):
        advice = _without_the_reference(cell) or (advice if Attempt.FIX in cell.tried else _HARNESS_FIX)
    elif not cell.is_users and suspects == [Link.WEIGHTS]:
        advice = _OTHER_RELEASE
    return said, cell.suggestion or str(fault.advice if fault else "") or advice


def _without_the_reference(cell: CellResult) -> str:
    """The advice for files whose weights could not be compared here. They may be another model's, beyond any fix."""
    gap = next((x for x in cell.probes if x.link is Link.WEIGHTS and x.skip_cause is SkipCause.MACHINE), None)
    return f"It may be the wrong file, as its weights were not compared: {gap.reason}. {gap.advice}" if gap else ""


def doubt_of_the_reference(cells: Sequence[CellResult]) -> str:
    """The advice of a tokenizer's fault that may be the reference's own. A fix would then damage a sound file."""
    faults = (x for cell in cells for x in cell.probes if x.verdict.is_fault and x.link is Link.TOKENIZER)
    return next((str(x.advice) for x in faults if x.advice and x.probe and x.kind is FaultKind.FILES), "")


def advice_lines(cell: CellResult, suggestion: str) -> list[str]:
    """A cure that was tried, or else a suggestion that is marked as one."""
    if cure := cell.cure:
        start = "Workaround" if cure.attempt is Attempt.WORKAROUND else "Fix"
        doubt = doubt_of_the_reference([cell])
        return [
            *([to_do(doubt), "Only if the reference's tokenizer is right as it is:"] if doubt else []),
            f"{start} ({'tested' if cure.is_tested else 'a suggestion'}): {cure.text}",
            cure.command and f"  {cure.command}",
        ]
    is_of_files = any(link in LINKS_IN_FILES and link is not Link.WEIGHTS for link in cell.suspects)
    tried = [_TRIED[x] for x in cell.tried if x is Attempt.CONVERSION or is_of_files]
    return [f"Tried: {' '.join(tried)}" if tried else "", suggestion and to_do(suggestion)]


def to_do(suggestion: object) -> str:
    return f"To do (a suggestion): {suggestion}"


def verdict_on_pass(cells: Sequence[CellResult]) -> str:
    """Takes one variant's cells, none of which has a fault."""
    if not (ran := [cell for cell in cells if cell.ran]):
        return "It is not known whether this is the same model: it could not be checked here."
    if any(cell.is_inconclusive for cell in ran):
        return "It is not known whether this is the same model: something that can change its output was not examined."
    if any(cell.accepted for cell in ran):
        return "No fault was found. You have accepted that some of it was not examined."
    if all(cell.files_only for cell in ran):
        return "Its files show no fault. The model was not run."
    if any(cell.not_examined for cell in ran) or any(not cell.ran and not cell.is_impossible for cell in cells):
        return "No fault was found in the cells that could run here."
    if ran[0].miniature:
        return "A small model of the same architecture stays the same model. The real weights were not run."
    if not any(cell.under_test for cell in ran):
        return "This is the reference itself, and it gives the output that was recorded."
    return "This is the same model: it differs from the reference only by rounding."
