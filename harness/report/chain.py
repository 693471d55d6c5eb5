"""A cell's chain of links, from the reference to what is served, and its map of the weights' errors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.finding import LINKS_IN_FILES, Finding, Link, SkipCause, Verdict
from harness.report.exhibits import TensorError
from harness.report.model import CellResult

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_APART = ("request", "tokenizer", "serving", "images")  # they neither spoil the model's links, nor are spoilt by them
_MEANINGS = {
    "request": "Does the model get the reference's tokens, and is its choice taken as it is?",
    "tokenizer": "Does text become the reference's tokens?",
    "weights": "Is each tensor the reference's, rounded?",
    "settings": "Are its settings and its vocabulary the reference's?",
    "conversion": "Is it the reference, in float32?",
    "graph": "Does it compute the reference, in float32 on its own weights?",
    "precision": "Does this precision add only its rounding?",
    "kernels": "Do this precision's kernels add only their rounding?",
    "model": "Are its log-probabilities the reference's?",
    "serving": "Do its cache, its batches and its streams leave the answer as it is?",
    "images": "Does an image become the reference's tokens, pixels and embeddings, and are those decoded rightly?",
    "sharding": "Do several ranks give what one does?",
}


@dataclass(frozen=True)
class ChainLink:
    name: str
    state: str  # "sound", "broken", "in doubt", "behind a fault" or "not run"
    meaning: str


@dataclass(frozen=True)
class WeightsMap:
    layers: list[int]
    rows: dict[str, dict[int | None, TensorError]]  # by the kind of tensor, and its layer if it is in one


def chain_of(cell: CellResult, cells: Sequence[CellResult]) -> list[ChainLink]:
    """An earlier link is tested by the variant's cell in float32, or on one rank."""

    def own(dtype: str) -> list[Finding]:
        alike = (cell.subject, cell.variant, cell.libraries, dtype, 1)
        return [y for x in cells if (x.subject, x.variant, x.libraries, x.dtype, x.ranks) == alike for y in x.probes]

    def of(probes: Sequence[Finding], *links: Link) -> list[Finding]:
        return [x for x in probes if x.link in links and x.subject != "quality"]

    on_one_rank = own(cell.dtype) if cell.ranks > 1 else cell.probes
    steps = {link: of([*cell.probes, *on_one_rank], link) for link in (Link.REQUEST, Link.TOKENIZER, Link.WEIGHTS)}
    steps[Link.SETTINGS] = [x for x in of(cell.probes, Link.SETTINGS) if x.verdict.is_fault]
    steps |= {link: of(on_one_rank, link) for link in (Link.MODEL, Link.SERVING)}
    steps = {link: probes for link, probes in steps.items() if probes}
    if cell.tests is not Link.MODEL:
        on_own_weights = cell.tests in (Link.GRAPH, Link.KERNELS)
        steps[Link.GRAPH if on_own_weights else Link.CONVERSION] = of(own("float32"), Link.CONVERSION, Link.GRAPH)
        if cell.dtype != "float32":
            steps[Link.KERNELS if on_own_weights else Link.PRECISION] = of(on_one_rank, Link.PRECISION, Link.KERNELS)
    if of_images := of(on_one_rank, Link.IMAGES):
        steps[Link.IMAGES] = of_images
    if cell.ranks > 1:
        steps[Link.SHARDING] = [x for x in cell.probes if x.link not in LINKS_IN_FILES]

    chain: list[ChainLink] = []
    is_spoilt = False
    suspects = cell.suspects
    for name, probes in steps.items():
        state = _state(probes)
        if name in suspects and len(suspects) > 1:
            state = "in doubt"
        elif state == "not run" and [name] == suspects and not cell.probes:
            state = "broken"
        elif state != "not run" and name not in _APART and is_spoilt:
            state = "behind a fault"
        is_spoilt |= state == "broken" and name not in _APART
        chain.append(ChainLink(name, state, _MEANINGS[name]))
    return chain


def _state(probes: Sequence[Finding]) -> str:
    if any(probe.verdict.breaks_a_link for probe in probes):
        return "broken"
    waited = any(probe.skip_cause is SkipCause.EARLIER_STEP for probe in probes)
    has_passed = any(probe.verdict is Verdict.PASS for probe in probes)
    return "not run" if not has_passed or (waited and all(probe.used is None for probe in probes)) else "sound"


def weights_map(cell: CellResult) -> WeightsMap | None:
    """Where several tensors share a place, as a layer's experts do, the worst stands for them."""
    rows: dict[str, dict[int | None, TensorError]] = {}
    for tensor in sorted(cell.tensors, key=lambda x: (x.wrong, x.error or 0)):
        layer = _LAYER.search(tensor.name)
        kind = re.sub(r"(?<=experts\.)\d+", "*", _LAYER.sub("*", tensor.name, count=1)).removesuffix(".weight")
        rows.setdefault(kind, {})[int(layer[0]) if layer else None] = tensor
    layers = sorted({layer for row in rows.values() for layer in row if layer is not None})
    return WeightsMap(layers, dict(sorted(rows.items(), key=lambda row: (None in row[1], row[0])))) if rows else None
