"""all-MiniLM-L6-v2, quantized in each way by ONNX Runtime's own tools. The 4-bit quantizer needs onnx-ir.

python -m benchmarks.static_onnx      writes its table into docs/figures.md
"""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import transformers

from benchmarks.common import a_few_at_a_time, publish, run_case, table
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.runner.check import case_for_check
from tests.helpers import artifact_of
from tests.models import MINILM
from tests.quantize_onnx import BLOCKS, STATIC, quantized_export


def main() -> None:
    sentences = [x for x in " ".join(" ".join(topics.values()).split()).split(". ") if 30 < len(x) < 300][::30][:64]
    ids, schemes = transformers.AutoTokenizer.from_pretrained(MINILM)(sentences).input_ids, STATIC | BLOCKS
    with tempfile.TemporaryDirectory() as folder, Pool(2) as pool:
        settings = Settings(ranks=1, device="cpu", report_dir=Path(folder, "report"))
        _, export = pool.wait(artifact_of({"model": MINILM}, {"backend": "onnxruntime"}, pool, settings))
        paths = [quantized_export(export, Path(folder, scheme), scheme, ids) for scheme in schemes]
        cases = [case_for_check(CheckOptions(reference=MINILM, converted=path), pool, settings) for path in paths]
        done = pool.wait(a_few_at_a_time([run_case(case, pool, settings) for case in cases], 2))
    rows = []
    for scheme, ran in zip(schemes, done, strict=True):
        cell = next((x for x in ran.cells[::-1] if x.verdict != "pass"), ran.cells[-1])
        name = f"static int8: {scheme}" if scheme in STATIC else scheme
        rows.append([name, cell.verdict, f"{cell.worst_cosine:.2f}"])
        print(*rows[-1], cell.reason, sep=" | ")
    publish("figures.md", "static-onnx", table(["Quantized as", "Verdict", "Worst cosine"], rows))


if __name__ == "__main__":
    main()
