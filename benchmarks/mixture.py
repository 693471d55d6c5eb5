"""A deep mixture on many seeds: sound, with one expert too few, and with two experts swapped in one layer.

python -m benchmarks.mixture      writes its table into docs/figures.md
"""

import shutil
import tempfile
from pathlib import Path

from benchmarks.common import a_few_at_a_time, publish, run_case, table
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.report.model import CellResult
from tests.families import MIXTURES
from tests.helpers import artifact_of, make_case
from tests.planted.artifacts import edited_gguf, swap_experts

SEEDS = range(10)
DEEP = MIXTURES["qwen3_moe"] | {"num_hidden_layers": 24, "num_experts": 64, "num_experts_per_tok": 8}
DEEP |= {"moe_intermediate_size": 64}
Q4_K_M = {"backend": "llama.cpp", "convert": {"quantization": "Q4_K_M"}}
FAULTS = {
    "One expert too few": {"metadata": {"qwen3moe.expert_used_count": 7}},
    "Two experts swapped": {"tensors": swap_experts(layer=17, first=5, second=41)},
}


async def one_seed(seed: int, pool: Pool, settings: Settings) -> list[CellResult]:
    reference = {"architecture": DEEP, "seed": seed, "recipe": 2}
    checkpoint, sound = await artifact_of(reference, Q4_K_M, pool, settings)
    with tempfile.TemporaryDirectory() as folder:
        variants = {"Sound": {"backend": "llama.cpp", "dtypes": ["float32", "int8"], "path": str(sound)}}
        for name, edits in FAULTS.items():
            path = edited_gguf(sound / "model.gguf", Path(folder, f"{name}.gguf"), **edits)
            variants[name] = {"backend": "llama.cpp", "path": str(path)}
        cells = (
            await run_case(make_case("deep", {"reference": reference, "variants": variants}), pool, settings)
        ).cells
    for cell in cells:
        routes = [probe.reason for probe in cell.probes if probe.subject == "routes"]
        print(
            seed,
            cell.variant,
            cell.dtype,
            cell.verdict,
            cell.reason[:200],
            cell.hides_below,
            routes,
            sep=" | ",
            flush=True,
        )
    for made in (checkpoint, sound):
        shutil.rmtree(made)
    return cells


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Pool(2) as pool:
        settings = Settings(ranks=1, device="cpu", report_dir=Path(folder))
        done = pool.wait(a_few_at_a_time([one_seed(seed, pool, settings) for seed in SEEDS], 2))
    rows = []
    for cells in zip(*done, strict=True):
        passed = [cell for cell in cells if cell.verdict == "pass"]
        figures = (
            [f"{max(x.used for x in passed):.0%}", f"{max(x.hides_below for x in passed):.1g}"] if passed else ["", ""]
        )
        rows.append([cells[0].variant, cells[0].dtype, len(passed), sum(cell.failed for cell in cells), *figures])
    header = ["File", "Cell", "Pass", "Fail", "Largest share of the limit", "Limit, in nats"]
    publish("figures.md", "mixture", table(header, rows))


if __name__ == "__main__":
    main()
