"""The memory, disk and time of a whole run, from its plan. docs/figures.md sets them beside measured runs."""

import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.backends.batches import MOST_ROWS
from harness.case.case import Case
from harness.cluster.placement import Cluster
from harness.core.shape import Shape
from harness.runner.plan import Planned, disk_of
from harness.sources.targets import Target
from harness.support import cache
from harness.support.files import digest, read_json, write_json

_CHARACTERS_A_TOKEN = 4
_OTHER_POSITIONS = 420  # of the random and long inputs, with their padding
_PROBE_POSITIONS = 1800  # of a cell's probes and their decoding steps, beside those that take the prompts
# Other work, as the number of positions whose products take as long.
_A_PASS = 36  # reading every weight
_LOADING = 800  # with hashing
_JUDGING_WEIGHTS = 1200
_CONVERTING = 1500
_OF_A_MIXTURE = 1.25  # times as long: each expert takes few positions at a time
_START_SECONDS = 12
_MEMORY_MARGIN = 1.15  # for what malloc keeps
_REPORT, _A_POSITION = 5 << 20, 600  # bytes: the page with its plotting library, and a position of a golden or a trace


@dataclass(frozen=True)
class Estimate:
    memory: int
    disk: int  # without the download
    seconds: float  # on this machine's CPU, with nothing cached


def estimate(
    case: Case, shape: Shape, plan: Sequence[Planned], targets: Mapping[str, Target], cluster: Cluster
) -> Estimate:
    """Cells that are skipped count too, so that a refusal can say what the run needs."""
    cells = [planned for planned in plan if not planned.skip or planned.too_large]
    used = {name: targets[name] for name in dict.fromkeys(planned.cell.variant for planned in cells)}
    workers = [planned.needs.host * planned.cell.ranks for planned in cells]
    workers += [shape.reference_bytes(cluster.least_memory), *(x.needs(shape).host for x in used.values())]

    text = sum(len(str(prompt)) // _CHARACTERS_A_TOKEN + case.inputs.max_new_tokens for prompt in case.inputs.prompts)
    # A position takes only some of an MoE's weights, and a pass over a batch nearly all.
    every_weight = shape.parameters / shape.products_a_position
    generating = text + every_weight * _A_PASS * case.inputs.max_new_tokens * -(-len(case.inputs.prompts) // MOST_ROWS)
    forced = text + _OTHER_POSITIONS + every_weight * 4 * _A_PASS
    recording, probing = generating + 2 * forced, generating + _PROBE_POSITIONS
    on_files = sum(_JUDGING_WEIGHTS + _CONVERTING * (not x.is_users) for x in used.values())
    positions = recording + every_weight * (_LOADING + on_files)
    for planned in cells:
        share = shape.cut_down(planned.cell.layers).parameters / shape.parameters if planned.cell.layers else 1
        positions += share * (probing + forced + (recording if planned.cell.layers else 0))
    results = _REPORT + _A_POSITION * (text + _OTHER_POSITIONS) * (1 + len(cells))
    cores = len(cluster.hosts[0].cpus)
    products = positions * shape.products_a_position * (_OF_A_MIXTURE if shape.experts else 1)
    seconds = _START_SECONDS + products / (cores * _products_a_second())
    return Estimate(cluster.overhead + int(_MEMORY_MARGIN * max(workers)), results + disk_of(cells), seconds)


def _products_a_second() -> float:
    """On one core. It is measured once on each host, so that `plan` and a run say the same."""
    if not cache.has(memo := cache.entry(cache.Kind.DIGESTS, digest(["products a second", socket.gethostname()]))):
        square, times = np.ones((640, 640), np.float32), []
        for _ in range(30):
            started = time.process_time()  # which adds up the time of the threads
            square @ square.T.copy()
            times.append(time.process_time() - started)
        write_json(memo, len(square) ** 3 / min(times))
    return float(read_json(memo))
