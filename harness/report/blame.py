"""Names the first broken link: reference, conversion (weights, graph), precision (kernels) or sharding."""

from collections.abc import Sequence

from harness.compare.verdict import Link, Verdict
from harness.report.model import CellResult

_RAN_SHORT = (Verdict.OOM, Verdict.HANG)  # these say nothing of whether the numbers are right


def first_broken_link(cell: CellResult, cells: Sequence[CellResult]) -> str:
    """Walks the chain towards `cell`. A link that was not run is never assumed sound."""
    peers = [x for x in cells if x.subject == cell.subject and x.ran and x.asked.items() <= cell.asked.items()]

    def sound(candidates: list[CellResult]) -> bool | None:
        telling = [x for x in candidates if x is cell or x.verdict not in _RAN_SHORT]
        return all(x.verdict in (Verdict.PASS, Verdict.OVER_LIMIT) for x in telling) if telling else None

    def own(dtype: str, ranks: int) -> list[CellResult]:
        return [x for x in peers if (x.variant, x.dtype, x.ranks) == (cell.variant, dtype, ranks)]

    if cell.server:
        return _of_a_server(cell, sound(own(cell.dtype, 1)))
    if not cell.converted:
        return "conversion"
    if Link.WEIGHTS in cell.broken_links:
        return "conversion" if set(cell.stored) <= {"float32"} else "weights"
    if cell.verdict in _RAN_SHORT and cell.ranks == 1:
        return "running"
    reference = sound([x for x in peers if x.is_reference and (x.dtype, x.ranks) == ("float32", 1)])
    recorded = cell.recorded_with.get("transformers")
    if reference is None and cell.versions.get("transformers", recorded) == recorded:
        reference = True  # the golden is this very version's output
    chain = [("reference", reference)]
    exact = sound(own("float32", 1))
    if not cell.is_reference or exact is None:
        chain.append(("conversion", exact))
    if cell.dtype != "float32":
        chain.append(("precision", sound(own(cell.dtype, 1))))
    if cell.ranks > 1:
        chain.append(("sharding", False))

    suspects: list[str] = []
    for link, state in chain:
        # A later link that is sound clears all before it.
        suspects = [] if state else [*suspects, link]
        if state is False:
            break
    suspects = [_finer_name(link, cell) for link in suspects]
    return f"{' or '.join(suspects)}, not separated" if len(suspects) > 1 else "".join(suspects)


def _of_a_server(cell: CellResult, on_one_rank: bool | None) -> str:
    """A fault of its cache or its batches also moves the model's numbers, so it comes before those."""
    order = (Link.REQUEST, Link.WEIGHTS, Link.TOKENIZER, Link.CONVERSION, Link.SERVING, Link.MODEL, Link.SHARDING)
    broken = (link.value for link in order if link in cell.broken_links)
    return next(broken, "sharding" if cell.ranks > 1 and on_one_rank else "running")


def _finer_name(link: str, cell: CellResult) -> str:
    """A cell that tests the graph or the kernels has those names for conversion and precision."""
    if not any(probe.link in (Link.GRAPH, Link.KERNELS) for probe in cell.probes):
        return link
    if link == "conversion" and (Link.CONVERSION in cell.broken_links or cell.broken_links == {Link.TOKENIZER}):
        return link
    return {"conversion": "graph", "precision": "kernels"}.get(link, link)


def blame(cells: Sequence[CellResult]) -> None:
    for cell in cells:
        cell.link = first_broken_link(cell, cells) if cell.is_broken else ""
