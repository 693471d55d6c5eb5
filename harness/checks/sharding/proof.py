"""The proof that a model was split in the way that was asked for. Splitting can silently not happen."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from harness.backends.capabilities import SplitExperts
from harness.core.check import Evidence, ModelCheck
from harness.core.finding import FaultKind, Finding, Link, Probe, SkipCause, Verdict, out_of_scope, skipped
from harness.core.parallel import Parallel
from harness.core.trace import UNCOUNTED
from harness.protocol import Loaded
from harness.support.spelling import in_ranges, plural

SHARDED = Probe[None]("sharded", "the proof that it was sharded")
_WELL_OVER_ITS_PART = 1.2
_HARDLY_LESS = 0.9  # of the whole model, on one rank


class Sharded(ModelCheck):
    """Each rank has to show that it holds only a part: of the matrices, of the experts, or of the layers."""

    probes = (SHARDED,)
    link = Link.SHARDING

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        if evidence.parallel:
            yield _PROOFS[evidence.parallel](evidence.ranks)
        has_experts = any(loaded.expert_count for loaded in evidence.ranks)
        if evidence.parallel and has_experts and SplitExperts not in evidence.offers:
            yield out_of_scope("experts that no input reaches", "its experts cannot be called directly")


def by_shards(ranks: Sequence[Loaded]) -> Finding:
    if any(loaded.rank_bytes == UNCOUNTED for loaded in ranks):
        return skipped(SHARDED.name, SkipCause.MACHINE, "counting each rank's weights takes a C compiler: install gcc")
    for rank, loaded in enumerate(ranks):
        if not loaded.split_layers or not 0 < loaded.rank_bytes < loaded.whole_bytes:
            return _not_split(f"rank {rank} holds the whole model")
        # The layers of a model's blocks are numbered; its embedding and output layer are not.
        if not any(re.search(r"\d", name) for name in loaded.split_layers):
            return _not_split(f"only {', '.join(loaded.split_layers)} were split, and no layer of any block")
    loaded = max(ranks, key=lambda loaded: loaded.rank_bytes)
    share = loaded.rank_bytes / loaded.whole_bytes
    reason = f"{len(loaded.split_layers)} matrices are split; a rank holds {share:.0%} of the weights"
    if share > _HARDLY_LESS:
        reason += ", as most of them are in layers that stay whole"
    elif share > _WELL_OVER_ITS_PART / len(ranks):
        reason += ", as some layers stay whole"
    return Finding(SHARDED.name, Verdict.PASS, reason)


def by_experts(ranks: Sequence[Loaded]) -> Finding:
    """An expert may be on several ranks: servers copy the busiest ones."""
    return _by_parts("expert", [x.experts for x in ranks], max(x.expert_count for x in ranks), ranks)


def by_layers(ranks: Sequence[Loaded]) -> Finding:
    finding = _by_parts("layer", [x.layers for x in ranks], max(x.layer_count for x in ranks), ranks)
    twice = [layer for layer, count in Counter(x for loaded in ranks for x in loaded.layers).items() if count > 1]
    if twice and finding.verdict is Verdict.PASS:
        return _misplaced(f"more than one stage holds {named('layer', twice)}")
    return finding


def named(part: str, numbers: Sequence[int]) -> str:
    """Such as "layers 0 to 11"."""
    return f"{plural(len(numbers), part)} {in_ranges(numbers)}" if numbers else f"no {part}"


def _by_parts(part: str, held: Sequence[Sequence[int]], count: int, ranks: Sequence[Loaded]) -> Finding:
    for rank, (own, loaded) in enumerate(zip(held, ranks, strict=True)):
        if not own:
            return _not_split(f"rank {rank} shows no {part}s of its own")
        if len(own) >= count or not 0 < loaded.rank_bytes < loaded.whole_bytes:
            return _not_split(f"rank {rank} holds every {part}")
    places = "; ".join(f"rank {rank} holds {named(part, own)}" for rank, own in enumerate(held))
    if lost := sorted(set(range(count)).difference(*held)):
        return _misplaced(f"no rank holds {named(part, lost)}: {places}")
    share = max(loaded.rank_bytes / loaded.whole_bytes for loaded in ranks)
    return Finding(
        SHARDED.name, Verdict.PASS, f"split by {part}s: {places}. The largest has {share:.0%} of the weights"
    )


def _not_split(problem: str) -> Finding:
    return Finding(SHARDED.name, Verdict.TP_DRIFT, f"nothing was really sharded: {problem}", kind=FaultKind.NOT_SHARDED)


def _misplaced(problem: str) -> Finding:
    return Finding(SHARDED.name, Verdict.TP_DRIFT, problem, kind=FaultKind.SHARDING)


_PROOFS = {Parallel.TENSOR: by_shards, Parallel.EXPERT: by_experts, Parallel.PIPELINE: by_layers}
