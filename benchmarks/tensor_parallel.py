"""Rehearses CTranslate2's tensor parallel on each text architecture, and writes docs/tensor-parallel.md.

python -m benchmarks.tensor_parallel [MODEL_TYPE ...]     with names, it prints and does not publish
"""

import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import a_few_at_a_time, hardware, publish, table
from benchmarks.direct import transformers_runs
from benchmarks.sweep import CONFIRMED, PARTS, model_types, without_windows
from harness.case.options import Settings
from harness.cluster import launchers
from harness.cluster.pool import Pool
from harness.core.cell import Cell
from harness.core.parallel import Layout
from harness.engines.ctranslate2 import sharding
from harness.engines.ctranslate2.hypotheses import workarounds
from harness.explain.subject import subject_of
from harness.install.index import Index
from harness.reference import architecture, miniature
from harness.runner.cells import CaseRun
from harness.runner.prepare import prepare
from harness.runner.run import all_of
from harness.sources.environments import Libraries
from harness.support.errors import HarnessError
from tests.helpers import make_case

DEGREES = (2, 4)
HEADS = 8
BIAS_OPTIONS = ("attention_bias", "mlp_bias", "enable_bias", "bias")


@dataclass
class Trial:
    model_type: str
    biases: bool
    grouped: bool
    config: dict[str, Any]
    outcomes: dict[int, str] = field(default_factory=dict)  # by ranks
    way_round: str = ""


def sized(full: dict[str, Any], *, biases: bool, grouped: bool) -> dict[str, Any]:
    """Eight heads of the default width, with biases and grouped heads where the config has a key for them."""
    heads, _ = miniature.head_counts(full)
    config: dict[str, Any] = {key: biases for key in BIAS_OPTIONS if key in full}
    for key, value in full.items():
        if key in PARTS[:3] and isinstance(value, dict):
            config[key] = sized(value, biases=biases, grouped=grouped)
        elif not isinstance(key, str) or not isinstance(value, int):
            continue
        elif re.search("(key_value|kv)_heads$", key):
            config[key] = HEADS // 2 if grouped else HEADS
        elif re.search("(^n|^num|attention)_heads?$", key):
            config[key] = HEADS
        elif key in ("hidden_size", "d_model", "n_embd", "dim"):
            config[key] = value * HEADS // heads // 16 * 16
    if "new_decoder_architecture" in full:
        return config | {"new_decoder_architecture": True, "multi_query": False}
    return config | ({"multi_query": grouped} if "multi_query" in full else {})


def trials(model_type: str) -> Iterator[Trial]:
    default, seen = architecture.read_config({"model_type": model_type}).to_dict(), []
    for biases, grouped in itertools.product((False, True), repeat=2):
        given = {"model_type": model_type} | sized(default, biases=biases, grouped=grouped)
        if given not in seen:
            seen.append(given)
            small = without_windows(miniature.shrink(given, architecture.read_config(given).to_dict()))
            parsed = architecture.read_config(small)
            parsed.pad_token_id = 0
            names = [name for name, _ in architecture.skeleton(parsed).named_parameters() if "vision" not in name]
            has_biases = any(re.search(r"(?i)(attn|attention)\.(?!.*(norm|relative)).*\.bias$", x) for x in names)
            yield Trial(model_type, has_biases, grouped, small)


def direct(folder: Path, ranks: int) -> float | None:
    """The largest difference between N ranks and one. None where the engine raises or dies."""
    script, mpirun = Path(__file__).with_name("direct_sharded.py"), launchers.open_mpi(Index())
    with tempfile.TemporaryDirectory() as scratch:
        one, many = Path(scratch, "one.npy"), Path(scratch, "many.npy")
        subprocess.run([sys.executable, script, folder, one], check=True)
        # Open MPI's handler of signals hangs where the engine has spoilt the heap. Its timeout ends the ranks too.
        launch = [*mpirun.command(ranks), "--mca", "opal_signal", "", "--timeout", "120"]
        command = [*launch, sys.executable, script, folder, many, sharding.stand_in_library()]
        subprocess.run(command, env=mpirun.nested_variables(os.environ, ["here"]), capture_output=True)
        return float(np.abs(np.load(one) - np.load(many)).max()) if many.exists() else None


async def try_one(trial: Trial, pool: Pool, settings: Settings) -> None:
    values = {
        "reference": {"architecture": trial.config},
        "inputs": {"max_new_tokens": 8},
        "variants": {"ct2": {"backend": "ctranslate2", "tensor_parallel": True}},
    }
    cells = [Cell("ct2", "float32", Layout(ranks)) for ranks in (1, *DEGREES)]
    try:
        prepared = await prepare(make_case("sharded", values), cells, pool, settings)
        run = CaseRun(prepared, settings, Libraries())
        whole, *sharded = await all_of(run.start(prepared.plan, lambda *_: None, {}).values())
    except HarnessError as error:
        if transformers_runs(trial.config):
            raise
        print(trial.model_type, error, flush=True)
        trial.outcomes = dict.fromkeys(DEGREES, "not tried: transformers cannot run it")
        return
    if whole.verdict in ("crash", "skip"):
        print(trial.model_type, whole.reason, flush=True)
        trial.outcomes = dict.fromkeys(DEGREES, "not tried: it is refused on one rank too")
        return
    for cell in sharded:
        path = (await subject_of(whole, run)).artifact.path
        if cell.verdict == "pass":
            trial.outcomes[cell.ranks] = "right"
        elif (error := direct(path, cell.ranks)) is None:
            trial.outcomes[cell.ranks] = "refused"
        elif not error < CONFIRMED:
            trial.outcomes[cell.ranks] = f"**silently wrong** ({error:.2g})"
        else:
            trial.outcomes[cell.ranks] = "as on one rank" if whole.failed else f"unconfirmed {cell.verdict}"
        if trial.outcomes[cell.ranks] != "right" and cell.ran and cell.ranks == DEGREES[0] and not whole.failed:
            subject = await subject_of(cell if cell.trace else whole, run)
            ways = [way async for way in workarounds(replace(subject, cell=cell)) if way.works]
            trial.way_round = "; ".join(way.change + (" (not for beams)" if way.still_wrong else "") for way in ways)
    if whole.failed:
        trial.way_round = "none: it is wrong on one rank too"
    print(trial.model_type, trial.biases, trial.grouped, trial.outcomes, trial.way_round, sep=" | ", flush=True)
    for cell in (cell for cell in (whole, *sharded) if cell.verdict not in ("pass", "tp-drift")):
        print("   ", cell.ranks, cell.verdict, cell.reason[:160], flush=True)


def page(everything: list[Trial]) -> str:
    rows = [
        [x.model_type, "yes" if x.biases else "no", "yes" if x.grouped else "no", *x.outcomes.values(), x.way_round]
        for x in everything
    ]
    counts = Counter(re.sub(r"\*|:.*| \(.*", "", trial.outcomes[DEGREES[0]]) for trial in everything)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    header = ["Architecture", "Biases", "Grouped heads", *(f"{ranks} ranks" for ranks in DEGREES), "Workaround"]
    return f"{hardware()}\n\nOf {len(everything)} configurations on 2 ranks: {summary}.\n\n{table(header, rows)}"


def main(names: list[str]) -> None:
    everything = [trial for model_type in names or model_types() for trial in trials(model_type)]
    with tempfile.TemporaryDirectory() as folder, Pool(max(DEGREES)) as pool:
        settings = Settings(ranks=max(DEGREES), device="cpu", timeout=300, report_dir=Path(folder))
        pool.wait(a_few_at_a_time([try_one(trial, pool, settings) for trial in everything], 1))
    print(page(everything))
    if not names:
        publish("tensor-parallel.md", "architectures", page(everything))


if __name__ == "__main__":
    main(sys.argv[1:])
