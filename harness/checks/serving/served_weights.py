"""What a server says of its weights: whether they are the named file's, and what a limit without the file can hide."""

from collections.abc import Iterator

from harness.checks.audit import Contents
from harness.checks.serving.heard import PROMPTS
from harness.core.check import Evidence, ModelCheck
from harness.core.finding import FaultKind, Finding, Link, Probe, Verdict, note
from harness.instances.server.answers import SAME_SIZE, UNKNOWN_TYPE, Description
from harness.support.messages import SETTING, Message
from harness.support.spelling import size

FILE = Probe[None]("file")


class ServedWeights(ModelCheck):
    probes = (FILE,)
    link = Link.MODEL
    needs = (Description,)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        said, contents = evidence.get(Description), evidence.get(Contents)
        assert said and contents
        precision, other_file = said.precision, list(_other_file(said, contents))
        yield from other_file
        is_as_the_file_says = contents.has_own_files and evidence.traces[0].loaded.computed != precision.dtype
        if precision.assumed and not (is_as_the_file_says or evidence.expectation.findings):
            what = f"weights of about {precision.bits:.0f} bits" if precision.bits else precision.dtype
            assumed = f"The limit assumes {what}, as {precision.assumed}. To change that, give "
            yield note(Message(assumed, SETTING["path"], " or ", SETTING["dtypes"], "."))
        measured = next((finding for finding in evidence.findings if finding.probe is PROMPTS), None)
        if measured and measured.sharpness and not any(x.verdict.is_fault for x in (*evidence.findings, *other_file)):
            hidden = f"A fault below {measured.sharpness.hides_below:.2g} would pass."
            yield note(Message("Its log-probabilities are off by ", measured.reason, f". {hidden}"))


def _other_file(said: Description, contents: Contents) -> Iterator[Finding]:
    """A finer file than the one that was named would keep to its limit, so only what the server tells can show it."""
    if not (own := contents.loaded):
        return
    if said.weight_bytes and own.whole_bytes and abs(said.weight_bytes / own.whole_bytes - 1) > SAME_SIZE:
        difference = f"its weights take {size(said.weight_bytes)}, and the file's {size(own.whole_bytes)}"
    elif said.stored and own.stored and has_other_types(set(said.stored), set(own.stored)):
        difference = f"its tensors are {', '.join(said.stored)}, and the file's {', '.join(own.stored)}"
    else:
        return
    reason = f"{said.title} serves another file than {contents.name}: {difference}"
    advice = "Start it on that file, or name the one that it serves."
    yield Finding(FILE.name, Verdict.MISMATCH, reason, kind=FaultKind.FILES, advice=advice)


def has_other_types(served: set[str], stored: set[str]) -> bool:
    return not served - {UNKNOWN_TYPE} < stored if UNKNOWN_TYPE in served else served != stored
