"""Hypotheses about an artifact's weights."""

from harness.core.failures import NotMeasured
from harness.explain.steps import describe_tensors, vary_row_order
from harness.explain.subject import Cause, Subject, Untested
from harness.runner.cell_run import CellRun
from harness.support.spelling import some_of
from harness.weights.comparison import Unpaired
from harness.weights.inspection import Inspection
from harness.weights.judge import is_another_checkpoint, wrong_tensors

_MOST_TENSORS = 6


async def wrong_weights(run: CellRun) -> Cause | None:
    """It needs no output, which wrong weights leave without a limit."""
    tensors = run.observation(Inspection).tensors
    missing = [x for x in tensors if x.unpaired == Unpaired.MISSING]
    names = list(dict.fromkeys(x.name for x in (*wrong_tensors(tensors), *missing) if not x.fault))
    if not names or (is_another_checkpoint(tensors) and not missing):
        return None
    job = describe_tensors(run.recorded.of_the_model, run.artifact.address, names[:_MOST_TENSORS])
    try:
        patterns = await run.recorded.reference.measure(job, "explaining", run.with_engine)
    except NotMeasured as error:
        raise Untested(str(error.reason)) from error
    patterns = {x.name: "is missing" for x in missing if x.name in names[:_MOST_TENSORS]} | patterns
    if not (found := [f"{name} {pattern}" for name, pattern in patterns.items() if pattern]):
        return None
    others = f" {len(names) - _MOST_TENSORS} more tensors are wrong." if len(names) > _MOST_TENSORS else ""
    return Cause(f"The weights are wrong: {some_of(found, '; ', _MOST_TENSORS)}.{others}", None, None, "")


async def wrong_order(subject: Subject) -> Cause | None:
    if not (read_back := subject.run.observation(Inspection).read_back) or subject.artifact.computes_as_the_reference:
        raise Untested("its weights have the reference's own names, or are not read back")
    sketches = subject.some_sketches()
    job = vary_row_order(subject.run.recorded.files, list(sketches), read_back)
    if not (match := subject.best_of(await subject.on_reference(job), sketches)):
        return None
    text, before, after = match
    return Cause(
        f"The weights are wrong in every layer: {text}.", before, after, "against the reference with that order"
    )
