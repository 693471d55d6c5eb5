"""Mixtures of experts under transformers, in each kind of parallelism.

python -m benchmarks.parallel      writes the table in docs/ranks.md
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.billion import MIXTURE
from benchmarks.common import hardware, publish, table
from harness.case.case import find_case
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.report.model import CellResult
from harness.runner.prepare import prepare
from harness.runner.run import Run, all_of
from harness.runner.selection import cells_of
from tests.helpers import make_case

VARIANTS = {
    "as it is": {"backend": "transformers", "parallel": ["tensor", "expert", "pipeline"]},
    "corrected": {"backend": "tests.planted.parallel:CorrectedStages", "parallel": ["pipeline"]},
}
HEADER = ["Model", "Ranks", "Tensor", "Expert", "Pipeline", "Pipeline, corrected", "Worst expert"]
# The last two are transformers' default configs.
MINIATURES = {
    "gpt-oss-120b": find_case("gpt-oss-120b").reference.architecture,
    "Mixtral": {"model_type": "mixtral"},
    "Qwen3-MoE": {"model_type": "qwen3_moe"},
}


def rows_of(name: str, reference: dict, settings: Settings) -> list[list[str]]:
    case = make_case(name, {"reference": reference, "variants": VARIANTS})
    wanted = [x for x in cells_of(case, settings, settings.ranks) if x.ranks != 3 and x.id != "corrected-float32-1"]
    with Pool(settings.ranks) as pool:
        run = Run(pool, settings)
        prepared = pool.wait(prepare(case, wanted, pool, settings, "cpu"))
        cells = pool.wait(all_of(run.start(prepared).values()))
    assert all(cell.verdict == "pass" for cell in cells if cell.ranks == 1), [cell.reason for cell in cells]
    rows = []
    for ranks in sorted({cell.ranks for cell in cells} - {1}):
        own = [cell for cell in cells if cell.ranks == ranks]
        worst = max(x.ratios.get("token", 0) for cell in own for x in cell.probes if x.subject == "experts")
        rows.append([name, ranks, *map(outcome, own), f"{worst:.1g}"])
        print(rows[-1], [cell.reason for cell in own if cell.failed], flush=True)
    return rows


def outcome(cell: CellResult) -> str:
    return f"`{cell.verdict}` in `{cell.probes[cell.cause].subject}`" if cell.cause is not None else cell.verdict.value


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(ranks=2, device="cpu", report_dir=Path(folder))
        small = replace(settings, ranks=4, miniature=True)
        rows = [
            row
            for name, config in MINIATURES.items()
            for row in rows_of(f"{name}'s miniature", {"architecture": config}, small)
        ]
        rows += rows_of(MIXTURE.rpartition("/")[2], {"model": MIXTURE}, settings)
    publish("ranks.md", "parallel", f"{hardware()}\n\n{table(HEADER, rows)}")


if __name__ == "__main__":
    main()
