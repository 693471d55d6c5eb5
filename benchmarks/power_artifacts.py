"""The planted faults in 4-bit GGUF files and in float32 ONNX exports, and sound files of both.

Some faults go through the converter, and some are planted in the finished file.

python -m benchmarks.power_artifacts      writes its tables into docs/figures.md
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from random import Random

from benchmarks.common import a_few_at_a_time, hardware, publish, run_case, table
from benchmarks.power import SOUND
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.core.failures import StepFailed
from harness.report.model import CellResult
from harness.support.errors import HarnessError
from tests.helpers import artifact_of, make_case
from tests.planted import one_item
from tests.planted.artifacts import faults_for, planted_artifact
from tests.planted.catalogue import INPUTS, Fault

SEED = 2
LLAMA3_LENGTH = SOUND["llama 3 RoPE"]["rope_scaling"]["original_max_position_embeddings"]


def gguf(quantization: str, dtypes: list[str], **load: object) -> dict:
    return {"backend": "llama.cpp", "dtypes": dtypes, "convert": {"quantization": quantization}, "load": load}


def onnx(dtypes: list[str], **convert: str) -> dict:
    return {"backend": "onnxruntime", "dtypes": dtypes, "convert": convert}


ARCHITECTURES = SOUND | {
    # llama.cpp's converter reads this length only at the config's top level.
    "llama 3 RoPE": SOUND["llama 3 RoPE"] | {"original_max_position_embeddings": LLAMA3_LENGTH},
    "wide llama": SOUND["wide llama"] | {"intermediate_size": 768},  # whole blocks
    "roberta": SOUND["roberta"] | {"type_vocab_size": 1},  # as published: Optimum's export takes no token types
}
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
        *(SOUND_GGUF, ("llama", "llama 3 RoPE", "wide llama", "qwen3", "gemma", "gpt2")),
    ),
    "ONNX, float32": (
        *(onnx(["float32"]), ("llama", "gpt2", "t5", "bart", "m2m", "bert")),
        *(SOUND_ONNX, ("llama", "gpt2", "t5 1.1", "bart", "bert", "roberta")),
    ),
}


async def faulty(fault: Fault, variant: dict, pool: Pool, settings: Settings) -> bool | None:
    """Whether it was caught. None where no file has it: the converter refuses it, or it changes no stored byte."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            case = await planted_artifact(fault, variant, Path(folder), pool, settings, seed=SEED)
        except StepFailed as error:
            print(variant["backend"], fault.name, "refused", error.failure.reason, sep=" | ", flush=True)
            return None
        if case is None:
            return None
        cells = (await run_case(case, pool, settings)).cells
    print(variant["backend"], fault.name, cells[0].verdict, cells[0].reason[:110], sep=" | ", flush=True)
    # A crash that was not planted may be the planting's own.
    return any(cell.failed and (cell.verdict != "crash" or fault.verdict == "crash") for cell in cells)


def gguf_key(key: str, value: object) -> Callable[..., str]:
    def change(folder: Path, random: Random) -> str:
        one_item.in_gguf(folder, metadata={key: value})
        return key

    return change


# Each variant, its model, and the changes to its finished files. One that picks at random is made several times.
FINISHED = {
    "Finished GGUF, Q4_K_M": (
        *(gguf("Q4_K_M", BOTH), "wide llama"),
        [
            *[one_item.gguf_tensor] * 16,
            gguf_key("llama.rope.freq_base", 10_010.0),
            gguf_key("llama.attention.layer_norm_rms_epsilon", 1e-5),
            gguf_key("llama.attention.sliding_window", 512),
            gguf_key("tokenizer.ggml.eot_token_id", 300),
        ],
    ),
    "Finished ONNX, float32": (
        onnx(["float32"]),
        "gpt2",
        [one_item.export_tensor] * 8 + [one_item.tokenizer_token] * 2,
    ),
    "Finished CTranslate2, int8": (
        *({"backend": "ctranslate2", "dtypes": BOTH, "convert": {"quantization": "int8"}}, "llama"),
        [one_item.folder_tensor] * 8 + [one_item.folder_token] * 2,
    ),
}


async def finished(title: str, pool: Pool, settings: Settings) -> list[str]:
    variant, model, changes = FINISHED[title]
    reference, missed = {"architecture": ARCHITECTURES[model], "seed": SEED}, []
    _, made = await artifact_of(reference, variant, pool, settings)

    async def cells_of(path: Path) -> list[CellResult]:
        served = {"backend": variant["backend"], "dtypes": variant["dtypes"], "path": str(path)}
        return (
            await run_case(make_case(model, {"reference": reference, "variants": {"x": served}}), pool, settings)
        ).cells

    for seed, change in enumerate(changes):
        with tempfile.TemporaryDirectory() as folder:
            item = change(copy := shutil.copytree(made, Path(folder, "copy")), Random(seed))
            with contextlib.suppress(HarnessError):  # a file that is refused has not passed
                missed += [] if any(cell.failed for cell in await cells_of(copy)) else [item]
    cells = await cells_of(made)
    not_passed, used = sum(cell.verdict != "pass" for cell in cells), max(cell.used or 0 for cell in cells)
    caught = f"{len(changes) - len(missed)} of {len(changes)}"
    return [title, caught, "; ".join(missed), "", f"{not_passed} of {len(cells)}", f"{used:.0%}"]


async def sound(name: str, variants: dict, pool: Pool, settings: Settings) -> list[CellResult]:
    values = {
        "reference": {"architecture": ARCHITECTURES[name], "seed": SEED},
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
            missed, unchanged = (
                "; ".join(fault.name for fault, found in zip(faults, caught, strict=True) if found is outcome)
                for outcome in (False, None)
            )
            planted = [found for found in caught if found is not None]
            not_passed = f"{sum(cell.verdict != 'pass' for cell in cells)} of {len(cells)}"
            used = max(cell.used or 0 for cell in cells)
            rows.append([title, f"{sum(planted)} of {len(planted)}", missed, unchanged, not_passed, f"{used:.0%}"])
            print(rows[-1], flush=True)
        rows += pool.wait(a_few_at_a_time([finished(title, pool, settings) for title in FINISHED], 2))
    header = [
        "Faults planted in",
        "Caught",
        "Not caught",
        "Changed no byte, or refused by the converter",
        "Sound cells that did not pass",
        "Their largest share of the limit",
    ]
    print(text := f"{hardware()}\n\n{table(header, rows)}")
    publish("figures.md", "artifacts", text)


if __name__ == "__main__":
    main()
