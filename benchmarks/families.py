"""Each of today's model families as a seeded miniature, on each engine that serves it, sound and with a fault.

python -m benchmarks.families [FAMILY...]      writes docs/families.md; with names, only their rows are made anew
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import direct, direct_gguf
from benchmarks.common import DOCS, a_few_at_a_time, hardware, publish, run_case, table
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.core.failures import StepFailed
from harness.engines.onnxruntime.engine import TRANSFORMERS as OLDER
from harness.install.layers import Pin, layered
from harness.report.model import CellResult
from harness.sources.environments import Libraries, base_environment
from tests.families import FAMILIES, HELD_OUT, KINDS
from tests.helpers import artifact_of, make_case, unexamined
from tests.planted import new_parts

TYPES = {"F32": "float16", "Q8_0": "int8", "Q4_K_M": "int8"}  # each with the dtype of its second cell
HEADER = ["Family", "Kind", *TYPES, "Fault planted in Q4_K_M", "CTranslate2", "transformers, 2 ranks"]
LONG = 136  # tokens before those that a direct comparison reads


def gguf(kind: str) -> dict:
    return {"backend": "llama.cpp", "dtypes": ["float32", TYPES[kind]], "convert": {"quantization": kind}}


def outcome(family: str, cells: list[CellResult]) -> str:
    for cell in cells:
        gaps = [item for item in unexamined(cell) if "tower" not in item]
        print(family, cell.title, cell.verdict, cell.reason[:200], gaps or "", sep=" | ", flush=True)
    if failed := [cell for cell in cells if cell.failed]:
        return f"**{failed[0].verdict}** [{failed[0].reason.rpartition('[')[2][:-1] if failed[0].trace else 'load'}]"
    if not all(cell.ran for cell in cells):
        return "–"
    return f"{'inconclusive' if gaps else 'pass'}, {max(cell.used or 0 for cell in cells):.0%}"


async def row_of(family: str, pool: Pool, settings: Settings) -> list[str]:
    reference, libraries = {"architecture": FAMILIES[family]}, Libraries()

    async def ran(variant: dict, path: Path | None = None) -> list[CellResult]:
        variant = {"backend": variant["backend"], "dtypes": variant["dtypes"], "path": str(path)} if path else variant
        return (
            await run_case(make_case(family, {"reference": reference, "variants": {"x": variant}}), pool, settings)
        ).cells

    try:
        await artifact_of(reference, gguf("F32"), pool, settings)
    except StepFailed as error:
        print(family, "the converter raises", error.failure.reason, sep=" | ", flush=True)
        libraries = Libraries(converter=layered(base_environment(), [Pin("transformers", OLDER)], libraries.index))
    row = [f"{family}{' †' if family in HELD_OUT else ''}{'' if libraries.converter == base_environment() else ' ‡'}"]
    row.append(next(kind for kind, own in KINDS.items() if family in own))
    try:
        for kind in TYPES:
            checkpoint, path = await artifact_of(reference, gguf(kind), pool, settings, libraries)
            row.append(outcome(family, cells := await ran(gguf(kind), path)))
            if kind == "F32" and cells[0].failed and cells[0].trace:
                row[-1] += f"; directly {direct_gguf.largest_error(str(checkpoint), str(path), LONG):.1g}"
        with tempfile.TemporaryDirectory() as folder:
            faulty = await new_parts.with_a_fault(
                family, checkpoint, path, gguf(kind), Path(folder), pool, settings, libraries
            )
            (cell,) = await ran(gguf(kind) | {"dtypes": ["float32"]}, faulty)
        print(family, "planted", cell.verdict, cell.reason[:200], sep=" | ", flush=True)
        caught = "no telling" if cells[0].failed else "caught" if cell.verdict == "drift" else f"**{cell.verdict}**"
        row.append(f"{new_parts.description(family)}: {caught}")
    except StepFailed as error:
        print(family, "the converter raises", error.failure.reason, sep=" | ", flush=True)
        row += ["**crash** [convert]"] * len(TYPES) + ["–"]
    row.append(outcome(family, cells := await ran(variant := {"backend": "ctranslate2"})))
    if cells[0].failed and cells[0].trace:
        original, folder = map(str, await artifact_of(reference, variant, pool, settings))
        row[-1] += f"; directly {max(direct.largest_error(original, folder, length) for length in (8, LONG)):.1g}"
    return [*row, outcome(family, await ran({"backend": "transformers", "tensor_parallel": True}))]


def main(names: list[str]) -> None:
    lines = (DOCS / "families.md").read_text().partition("<!-- families -->")[2].partition("<!-- /")[0].splitlines()
    rows = {cells[0].split()[0]: cells for line in lines if (cells := line.strip("| ").split(" | "))[0]}
    with tempfile.TemporaryDirectory() as folder, Pool(2) as pool:
        settings = Settings(ranks=2, device="cpu", timeout=120, report_dir=Path(folder))
        done = pool.wait(a_few_at_a_time([row_of(name, pool, settings) for name in names or FAMILIES], 2))
    rows |= dict(zip(names or FAMILIES, done, strict=True))
    publish("families.md", "families", f"{hardware()}\n\n{table(HEADER, [rows[x] for x in FAMILIES if x in rows])}")


if __name__ == "__main__":
    main(sys.argv[1:])
