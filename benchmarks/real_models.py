"""Checks real models as each engine's own tools convert them, and lists what was left unexamined.

python -m benchmarks.real_models [MODEL ...]      with no model named, writes its table into docs/figures.md
"""

import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.common import a_few_at_a_time, hardware, publish, run_case, table
from harness.case.options import Settings
from harness.cluster.pool import Pool
from tests.helpers import make_case

BOTH = ["float32", "int8"]
PAIRS = [["Where is the bridge?", "It crosses the river."], ["Where is the bridge?", "Bread needs yeast."]]


def variant(backend: str, stored: str = "", dtypes: object = "float32") -> dict:
    return {"backend": backend, "dtypes": dtypes, "convert": {"quantization": stored} if stored else {}}


FLOAT32 = {"CTranslate2 float32": variant("ctranslate2", "float32")}
CT2 = FLOAT32 | {"float16": variant("ctranslate2", "float16"), "int8": variant("ctranslate2", "int8", BOTH)}
ONNX = {"Optimum's export": variant("onnxruntime")}
GGUF = {"GGUF Q8_0": variant("llama.cpp", "Q8_0", BOTH)}
MORE_GGUF = {x: variant("llama.cpp", x, BOTH) for x in ("Q4_0", "Q4_K_M")}
MORE_GGUF["F16"] = variant("llama.cpp", "F16", ["float32", "float16"])


def models() -> dict[str, dict[str, dict]]:
    patterns = ["*.json", "*.txt", "onnx/model.onnx", "onnx/model_quantized.onnx"]
    xenova = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=patterns), "onnx")
    files = {"model.onnx": "float32", "model_quantized.onnx": BOTH}
    published = {
        f"Xenova's {x}": {"backend": "onnxruntime", "path": str(xenova / x), "dtypes": y} for x, y in files.items()
    }
    return {
        "HuggingFaceTB/SmolLM2-135M-Instruct": CT2 | GGUF | MORE_GGUF,
        "google/flan-t5-base": CT2,
        "facebook/bart-large-cnn": FLOAT32,
        "google/flan-t5-small": CT2 | ONNX,
        "google-t5/t5-small": CT2,
        "distilbert/distilgpt2": CT2 | GGUF | ONNX,
        "openai-community/gpt2": CT2,
        "openai/whisper-tiny": CT2,
        "google-bert/bert-base-uncased": CT2,
        "sentence-transformers/all-MiniLM-L6-v2": CT2 | published,
        "cross-encoder/ms-marco-MiniLM-L6-v2": FLOAT32,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": FLOAT32,
    }


async def row(model: str, variants: dict[str, dict], pool: Pool, settings: Settings) -> list[str]:
    inputs = {"prompts": PAIRS} if "marco" in model else {}
    case = make_case(Path(model).name, {"reference": {"model": model}, "inputs": inputs, "variants": variants})
    cells = (await run_case(case, pool, settings)).cells
    for cell in (cell for cell in cells if cell.verdict != "pass"):
        print(cell.title, cell.verdict, cell.reason, cell.not_examined, sep=" | ", flush=True)
    passed, unexamined = sum(x.verdict == "pass" for x in cells), {y.item for x in cells for y in x.not_examined}
    used = max(cell.used or 0 for cell in cells)
    print(
        result := [case.name, ", ".join(variants), f"{passed} of {len(cells)}", len(unexamined), f"{used:.0%}"],
        flush=True,
    )
    return result


def main(names: list[str]) -> None:
    chosen = {model: variants for model, variants in models().items() if Path(model).name in names or not names}
    with tempfile.TemporaryDirectory() as folder, Pool(2) as pool:
        settings = Settings(ranks=1, device="cpu", report_dir=Path(folder))
        rows = pool.wait(a_few_at_a_time([row(*each, pool, settings) for each in chosen.items()], 2))
    header = ["Model", "Artifacts", "Cells that passed", "Items not examined", "Largest share of the limit"]
    if not names:
        publish("figures.md", "real", f"{hardware()}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main(sys.argv[1:])
