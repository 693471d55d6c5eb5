"""Names the first broken link between the reference and a cell. A link that was not run is never assumed sound."""

from collections.abc import Sequence

from harness.core.conclude.conclusion import Conclusion, EarlierCells, Judged
from harness.core.conclude.faults import distinct_faults
from harness.core.finding import LINKS_IN_FILES, Link, Verdict

_RAN_SHORT = (Verdict.OOM, Verdict.HANG)  # these say nothing of whether the numbers are right
# A fault of a cache or of batches also moves the model's numbers, so `serving` comes before `model`.
_AROUND_THE_MODEL = (Link.REQUEST, *LINKS_IN_FILES, Link.SERVING, Link.MODEL, Link.SHARDING)


def suspects(own: Conclusion, links: Sequence[Link]) -> list[Link]:
    """Narrows the broken link to the tokenizer, the weights or the settings, where the files show the fault."""
    leading = distinct_faults(own.findings)[0].worst
    return [leading.link] if leading.link in LINKS_IN_FILES else list(links)


def first_broken_links(judged: Judged, own: Conclusion, earlier: EarlierCells) -> list[Link]:
    """The first broken link of the chain, or all that it could be where no cell has run between them."""
    cell, broken = judged.cell, {finding.link for finding in own.probes if finding.verdict.is_fault}
    if not judged.converted:
        return [Link.CONVERSION]
    if own.cause and own.cause.link is Link.IMAGES:
        return [Link.IMAGES]
    if judged.tests is Link.MODEL:  # no other cell tests a part of it, so only its own findings can tell
        ended = Link.SHARDING if _state_of(earlier.one_rank) else Link.RUNNING
        return [next((link for link in _AROUND_THE_MODEL if link in broken), ended)]
    if Link.WEIGHTS in broken:
        return [Link.WEIGHTS if judged.is_rounded else Link.CONVERSION]  # only rounding splits the conversion up
    if own.verdict in _RAN_SHORT and cell.ranks == 1:
        return [Link.RUNNING]
    found: list[Link] = []
    for link, is_sound in _chain(judged, earlier):
        found = [] if is_sound else [*found, link]  # a later link that is sound clears all before it
        if is_sound is False:
            break
    has_wrong_tokens = any(x.link is Link.SETTINGS and x.verdict is Verdict.MISMATCH for x in own.probes)
    is_not_the_graph = has_wrong_tokens or broken == {Link.TOKENIZER}
    return [Link.CONVERSION if link is Link.GRAPH and is_not_the_graph else link for link in found]


def _chain(judged: Judged, earlier: EarlierCells) -> list[tuple[Link, bool | None]]:
    """Each link up to the failed cell's own, and whether it is sound. None stands for a link that was not run."""
    cell, on_own_weights = judged.cell, judged.tests in (Link.GRAPH, Link.KERNELS)
    in_float32 = False if cell == cell.in_float32 else _state_of(earlier.float32)
    reference = False if judged.is_reference and cell == cell.in_float32 else _state(earlier.reference)
    chain = [(Link.REFERENCE, True if reference is None and judged.as_recorded else reference)]
    if not judged.is_reference or in_float32 is None:
        chain.append((Link.GRAPH if on_own_weights else Link.CONVERSION, in_float32))
    if cell.precision != "float32":
        on_one_rank = False if cell.ranks == 1 else _state_of(earlier.one_rank)
        chain.append((Link.KERNELS if on_own_weights else Link.PRECISION, on_one_rank))
    return [*chain, (Link.SHARDING, False)] if cell.ranks > 1 else chain


def _state_of(cell: Conclusion | None) -> bool | None:
    if cell and {x.link for x in cell.findings if x.verdict.is_fault} == {Link.IMAGES}:
        return True
    if cell and cell.verdict is Verdict.INCONCLUSIVE:
        is_broken = any(finding.verdict.breaks_a_link for finding in cell.findings)
        return False if is_broken else cell.has_right_output or None
    return _state([cell.verdict] if cell else [])


def _state(verdicts: Sequence[Verdict]) -> bool | None:
    telling = [verdict for verdict in verdicts if verdict not in (Verdict.SKIP, Verdict.INCONCLUSIVE, *_RAN_SHORT)]
    return all(verdict in (Verdict.PASS, Verdict.OVER_LIMIT) for verdict in telling) if telling else None
