"""`harness compare --text` beside llama-perplexity, on SmolLM2-135M-Instruct and the same text and GGUF files.

python -m benchmarks.quality      writes its table into docs/figures.md
"""

import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

from benchmarks.common import publish, run_case, table
from benchmarks.large_models import tool
from harness.case.options import Settings
from harness.cluster.pool import Pool
from tests.helpers import artifact_of, make_case
from tests.models import SMOLLM2

TYPES = ("Q8_0", "Q4_K_M", "Q2_K")
MEAN_KL = 0.02
FIGURES = (r"Mean +KLD: +([\d.]+)", r"99\.0% +KLD: +([\d.]+)", r"Same top p: +([\d.]+)", r"Mean PPL\(Q\) +: +([\d.]+)")


def llama_perplexity(file: Path, folder: Path, *more: str) -> str:
    line = [tool("llama-perplexity"), "-m", file, "-f", "text.txt", "-c", "512", "--kl-divergence-base", "logits"]
    done = subprocess.run([*line, "-t", "2", *more], cwd=folder, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def main() -> None:
    reference = {"model": snapshot_download(**SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"])}
    with tempfile.TemporaryDirectory() as name, Pool(2) as pool:
        folder, settings, rows = Path(name), Settings(ranks=1, device="cpu", report_dir=Path(name, "report")), []
        (folder / "text.txt").write_text(" ".join(topics["types"].split())[:10_000])
        made = {x: {"backend": "llama.cpp", "dtypes": "int8", "convert": {"quantization": x}} for x in (*TYPES, "F32")}
        files = {x: pool.wait(artifact_of(reference, made[x], pool, settings))[1] / "model.gguf" for x in made}
        tables = {"inputs": {"text": str(folder / "text.txt")}, "limits": {"mean_kl": MEAN_KL}}
        case = make_case("smol", tables | {"reference": reference, "variants": {x: made[x] for x in TYPES}})
        cells = pool.wait(run_case(case, pool, settings)).cells
        llama_perplexity(files["F32"], folder)
        for cell in cells:
            said, own = llama_perplexity(files[cell.variant], folder, "--kl-divergence"), cell.quality
            ours = (own.kl, own.kl_p99, 100 - 100 * own.changed_tokens, own.perplexity)
            theirs = [float(re.search(pattern, said)[1]) for pattern in FIGURES]
            figures = [f"{x:.4g} / {y:.4g} ({x / y - 1:+.1%})" for x, y in zip(ours, theirs, strict=True)]
            rows.append([cell.variant, *figures, cell.verdict])
            print(*rows[-1], own.tokens, cell.reason, sep=" | ", flush=True)
    header = ["File", "Mean KL", "99th percentile", "Same top token, %", "Perplexity", f"With `mean_kl = {MEAN_KL}`"]
    publish("figures.md", "quality", table(header, rows))


if __name__ == "__main__":
    main()
