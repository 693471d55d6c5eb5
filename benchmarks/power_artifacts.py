"""The planted faults in 4-bit GGUF files and in float32 ONNX exports, and sound files of both.

python -m benchmarks.power_artifacts      writes its tables into docs/figures.md
"""

import tempfile
from pathlib import Path

from benchmarks.common import a_few_at_a_time, hardware, publish, run_case, table
from benchmarks.power import SOUND
from harness.cluster.pool import Pool
from harness.options import Settings
from harness.report.model import CellResult
from tests.helpers import make_case
from tests.planted.artifacts import faults_for, planted_artifact
from tests.planted.catalogue import INPUTS, Fault

SEED = 2


def gguf(quantization: str, dtypes: list[str], **load: object) -> dict:
    return {"backend": "llama.cpp", "dtypes": dtypes, "convert": {"quantization": quantization}, "load": load}


def onnx(dtypes: list[str], **convert: str) -> dict:
    return {"backend": "onnxruntime", "dtypes": dtypes, "convert": convert}


BOTH = ["float32", "int8"]
SOUND_GGUF = {
    "F16": gguf("F16", ["float32", "float16"]),
    "Q4_K_M": gguf("Q4_K_M", BOTH),
    "Q4_0": gguf("Q4_0", BOTH),
    "Q4_0 in other settings": gguf("Q4_0", ["int8"], flash_attention=False, batch_size=16),
}
SOUND_ONNX = {"float32": onnx(["float32"]), "int8": onnx(BOTH, quantization="int8")}
# Each engine's faulty variant and the models that carry its faults; then its sound variants, and their models.
ENGINES = {
    "GGUF, Q4_0": (
        *(gguf("Q4_0", BOTH), ("llama", "gpt2")),
        *(SOUND_GGUF, ("llama", "llama 3 RoPE", "wide llama", "qwen3", "gemma", "gpt2", "gpt_neox")),
    ),
    "ONNX, float32": (
        *(onnx(["float32"]), ("llama", "gpt2", "t5", "bart", "m2m", "bert")),
        *(SOUND_ONNX, ("llama", "gpt2", "t5 1.1", "bart", "bert", "roberta")),
    ),
}


async def faulty(fault: Fault, variant: dict, pool: Pool, settings: Settings) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        case = await planted_artifact(fault, variant, Path(folder), pool, settings, seed=SEED)
        cells = (await run_case(case, pool, settings)).cells
    print(variant["backend"], fault.name, cells[0].verdict, cells[0].reason[:110], sep=" | ", flush=True)
    return any(cell.failed for cell in cells)


async def sound(name: str, variants: dict, pool: Pool, settings: Settings) -> list[CellResult]:
    values = {
        "reference": {"architecture": SOUND[name], "seed": SEED},
        "inputs": INPUTS.get(name, {}),
        "variants": variants,
    }
    cells = (await run_case(make_case(name, values), pool, settings)).cells
    for cell in (cell for cell in cells if cell.verdict != "pass"):
        print("SOUND", cell.title, cell.verdict, cell.reason, sep=" | ", flush=True)
    return cells


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder, Pool(2) as pool:
        settings = Settings(ranks=1, device="cpu", timeout=120, report_dir=Path(folder))
        for title, (variant, carriers, variants, models) in ENGINES.items():
            done = pool.wait(a_few_at_a_time([sound(name, variants, pool, settings) for name in models], 2))
            cells, faults = [cell for each in done for cell in each], faults_for(carriers)
            caught = pool.wait(a_few_at_a_time([faulty(fault, variant, pool, settings) for fault in faults], 2))
            missed = "; ".join(fault.name for fault, found in zip(faults, caught, strict=True) if not found)
            not_passed = sum(cell.verdict != "pass" for cell in cells)
            used = max(cell.used or 0 for cell in cells)
            rows.append(
                [title, f"{sum(caught)} of {len(caught)}", missed, f"{not_passed} of {len(cells)}", f"{used:.0%}"]
            )
    header = [
        "Faults planted in",
        "Caught",
        "Not caught",
        "Sound cells that did not pass",
        "Their largest share of the limit",
    ]
    print(text := f"{hardware()}\n\n{table(header, rows)}")
    publish("figures.md", "artifacts", text)


if __name__ == "__main__":
    main()
