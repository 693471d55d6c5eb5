"""Large models beside dense GGUF files: a mixture, a CTranslate2 folder, and flan-t5-xxl.

python -m benchmarks.size_others FOLDER      writes its table into docs/figures.md

Like `benchmarks.size`, it keeps each step's figures in FOLDER. It takes an hour, and 30 GiB of disk.
"""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from benchmarks.common import DOCS, hardware, publish, table
from benchmarks.large_models import LLAMAS, converting, quantize, seeded
from benchmarks.size import figures, harness, once
from tests.helpers import write_case
from tests.planted.checkpoints import with_experts_apart

# One layer's experts have 805 million parameters: 3 GiB in float32.
MIXTURE = {"model_type": "qwen3_moe", "vocab_size": 49152, "hidden_size": 2048, "num_hidden_layers": 1}
MIXTURE |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 1024}
MIXTURE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1024, "norm_topk_prob": True}


def mixture(root: Path) -> list[str]:
    (folder := root / "mixture").mkdir(parents=True, exist_ok=True)
    model, file = folder / "model", folder / "Q4_K_M.gguf"
    if not file.exists():
        with_experts_apart(seeded(MIXTURE, folder / "stacked"), model)
        subprocess.run(converting(model, folder / "BF16.gguf"), check=True, capture_output=True)
        quantize(folder / "BF16.gguf", file)
    usage = once(
        "check", harness("check", model, file, "--dtypes", "float32", "--max-memory", "2GiB"), folder / "check"
    )
    (cell,) = _cells(folder / "check")
    assert {x["probe"]: x["verdict"] for x in cell["probes"]}["weights"] == "pass"
    return [
        "A mixture in Q4_K_M, whose one layer of experts takes 3 GiB in float32",
        "2GiB",
        _said([cell]),
        *figures(usage)[:2],
    ]


def ctranslate2(root: Path) -> list[str]:
    model, folder = seeded(LLAMAS["3"], root / "3/model"), root / "3"
    if not (folder / "ct2.json").exists() and not (folder / "int8").exists():
        line = ["--model", model, "--output_dir", folder / "int8", "--quantization", "int8"]
        subprocess.run([sys.executable, "-m", "ctranslate2.converters.transformers", *line], check=True)
    usage = once("ct2", harness("check", model, folder / "int8", "--max-memory", "8GiB"), folder / "ct2")
    return [
        "3 billion parameters in a CTranslate2 folder, int8",
        "8GiB",
        _said(_cells(folder / "ct2")),
        *figures(usage)[:2],
    ]


def _flan(folder: Path, **changes: int) -> None:
    case = tomllib.loads((DOCS.parent / "cases/flan-t5-xxl.toml").read_text())
    reference = {"architecture": case["reference"]["architecture"] | changes, "recipe": 2}
    write_case(folder, "seeded", reference=reference, variants={"ct2": case["variants"]["ct2"]})


def flan_whole(root: Path) -> list[str]:
    _flan(folder := root / "flan/whole")
    usage = once("record", harness("record", "seeded", "--max-memory", "6GiB"), folder)
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return ["flan-t5-xxl: seeding and recording", "6GiB", "", *figures(usage)[:2]]


def flan_sharded(root: Path) -> list[str]:
    _flan(folder := root / "flan/sharded", num_layers=4, num_decoder_layers=4)
    usage = once("run", harness("run", "seeded", "--ranks", 2, "--dtypes", "float32"), folder)
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return [
        "flan-t5-xxl with 4 + 4 layers, converted, on 1 and 2 ranks",
        "",
        _said(_cells(folder)),
        *figures(usage)[:2],
    ]


def _cells(folder: Path) -> list[dict]:
    return json.loads((folder / "reports/latest/report.json").read_text())["cells"]


def _said(cells: list[dict]) -> str:
    return ", ".join(cell["verdict"] for cell in cells)


if __name__ == "__main__":
    rows = [run(Path(sys.argv[1]).resolve()) for run in (mixture, ctranslate2, flan_whole, flan_sharded)]
    print(text := f"{hardware()}\n\n{table(['Model', '--max-memory', 'Verdicts', 'Memory', 'Disk'], rows)}")
    publish("figures.md", "others", text)
