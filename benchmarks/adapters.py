"""gpt2 in each type, quantized with an importance matrix: whether it passes, and the smallest adapter that shows.

python -m benchmarks.adapters [FOLDER]      writes its tables into docs/figures.md

It takes a build with llama.cpp's tools, named by HARNESS_LLAMA_CPP. FOLDER keeps the files for another run.
"""

import bisect
import itertools
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.common import DOCS, a_few_at_a_time, bind_llama_cpp, hardware, publish, run_case, table
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.engines.llama_cpp import binding, builds
from harness.engines.llama_cpp.file import read_gguf
from harness.engines.llama_cpp.tensor_types import GgmlType, dequantize
from harness.engines.llama_cpp.weights import GgufWeights
from harness.weights.judge import judge_weights
from harness.weights.measures import compare_by_value
from harness.weights.source import EVERY_ROW, Tensor
from tests.helpers import artifact_of, make_case, tensor_of
from tests.planted.checkpoints import edited_checkpoint, with_adapter

MODEL = "openai-community/gpt2"
UNDER_4_BITS = ("IQ2_S", "IQ2_M", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K_M")
FILES = (*UNDER_4_BITS, "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_M", "Q6_K", "Q8_0")
TYPES = (
    "IQ2_XS",
    "IQ2_S",
    "Q2_K",
    "IQ3_XXS",
    "IQ3_S",
    "Q3_K",
    "IQ4_XS",
    "IQ4_NL",
    "Q4_0",
    "Q4_1",
    "Q4_K",
    "Q5_0",
    "Q5_1",
)
TYPES += ("Q5_K", "Q6_K", "Q8_0")
SHARES = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05)
INPUTS = {"prompts": ["The old bridge was closed, so", "def mean(values):"], "max_new_tokens": 8}
LAYERS = ("blk.0.", "blk.5.", "blk.11.")
ROWS = 128


def tool(name: str, *arguments: object) -> None:
    line = [Path(os.environ[builds.VARIABLE], "bin", name), *map(str, arguments)]
    subprocess.run(line, check=True, capture_output=True)


def make_files(whole: Path, folder: Path) -> None:
    if not (matrix := folder / "imatrix.gguf").exists():
        (text := folder / "text").write_text("".join(page.read_text() for page in sorted(DOCS.glob("*.md"))))
        tool("llama-imatrix", "-m", whole, "-f", text, "-o", matrix, "--chunks", 6, "--no-ppl")
    for kind in (kind for kind in FILES if not (folder / f"{kind}.gguf").exists()):
        tool("llama-quantize", "--imatrix", matrix, whole, folder / f"{kind}.gguf", kind)


async def verdict(model: Path, file: Path, pool: Pool, settings: Settings, *, static: bool) -> str:
    variants = {"x": {"backend": "llama.cpp", "path": str(file), "dtypes": ["int8"] if static else ["float32", "int8"]}}
    case = make_case("gpt2", {"reference": {"model": str(model)}, "inputs": INPUTS, "variants": variants})
    cells = (await run_case(replace(case, static=static), pool, settings)).cells
    print(
        model.name,
        file.name,
        *(f"{x.verdict} {x.reason[:150]} {x.not_examined[3 * static :]}" for x in cells),
        flush=True,
    )
    return ", ".join(dict.fromkeys(x.verdict for x in cells))


def smallest_adapter(file: Path, matrices: dict[str, np.ndarray]) -> str:
    stored = GgufWeights(read_gguf(file)).tensors

    def shows(share: float) -> bool:
        tuned = {name: values.copy() for name, values in matrices.items()}
        with_adapter(share, ".weight")(tuned)
        return judge_weights([compare_by_value(x, stored[x], tensor_of(tuned[x])) for x in tuned]).verdict.is_fault

    index = bisect.bisect_left(SHARES, True, key=shows)
    return f"{100 * SHARES[index]:g}%" if index < len(SHARES) else "none"


def quantized(rows: np.ndarray, kind: str, importance: np.ndarray | None) -> Tensor:
    code = gguf.GGMLQuantizationType[kind]
    content = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, code), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    binding.library().ggml_quantize_chunk(code, rows.ctypes.data, content.ctypes.data, 0, *rows.shape, weights)
    stored = GgmlType(kind, calibrated=True)
    stored.content = content.__getitem__
    return Tensor(name="", shape=rows.shape, type=stored, read=dequantize(content, kind).__getitem__)


def by_source(matrices: dict[str, np.ndarray], folder: Path) -> str:
    """Sound tensors, quantized from each type that files are made from, with and without the importance matrix."""
    sums, lines = read_gguf(folder / "imatrix.gguf").tensors, []
    for kind in TYPES:
        found = []
        for name, source, calibrated in itertools.product(matrices, ("F16", "BF16", "Q8_0"), (True, False)):
            if calibrated or not binding.library().ggml_quantize_requires_imatrix(gguf.GGMLQuantizationType[kind]):
                importance = dequantize(sums[f"{name}.in_sum2"].content(), "F32").ravel() if calibrated else None
                rows = np.ascontiguousarray(matrices[name][:: len(matrices[name]) // ROWS, :768])
                found.append(
                    compare_by_value(name, quantized(GgmlType(source).rounded(rows), kind, importance), tensor_of(rows))
                )
        test = "half a step" if found[0].on_its_grid else "spectrum" if found[0].spectrum else "order"
        worst = (
            f"at most {max(x.spectrum for x in found):.2f}"
            if found[0].spectrum
            else sum(x.unrounded_rows for x in found)
        )
        lines.append([kind, test, worst, f"{sum(judge_weights([x]).verdict.is_fault for x in found)} of {len(found)}"])
        print(lines[-1], flush=True)
    return table(["Tensor type", "Its test", "Rows that break it, or the spectrum", "Sound tensors that failed"], lines)


def main(folder: Path) -> None:
    base = Path(
        snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "merges.txt"], ignore_patterns="*/*")
    )
    with tempfile.TemporaryDirectory() as scratch, Pool(2) as pool:
        settings = Settings(ranks=1, device="cpu", report_dir=Path(scratch, "report"))
        whole = pool.wait(artifact_of({"model": str(base)}, {"backend": "llama.cpp"}, pool, settings))[1] / "model.gguf"
        make_files(whole, folder)
        endings = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
        tuned = {
            x: edited_checkpoint(base, Path(scratch, str(x)), weights=with_adapter(x, endings)) for x in (0.01, 0.05)
        }
        shares = {kind: 0.05 if kind in UNDER_4_BITS else 0.01 for kind in FILES}
        runs = [verdict(base, folder / f"{x}.gguf", pool, settings, static=False) for x in FILES]
        runs += [verdict(tuned[shares[x]], folder / f"{x}.gguf", pool, settings, static=True) for x in FILES]
        verdicts = pool.wait(runs[0]), *pool.wait(a_few_at_a_time(runs[1:], 2))

    bind_llama_cpp()
    tensors = GgufWeights(read_gguf(whole)).tensors
    matrices = {name: x.read(EVERY_ROW) for name, x in tensors.items() if x.width and name.startswith(LAYERS)}
    rows = [
        [kind, sound, f"{shares[kind]:.0%}: {against}", smallest_adapter(folder / f"{kind}.gguf", matrices)]
        for kind, sound, against in zip(FILES, verdicts, verdicts[len(FILES) :], strict=False)
    ]
    files = table(["File", "Against gpt2", "Against a fine-tune", "Smallest adapter seen"], rows)
    print(text := f"{hardware()}\n\n{files}\n\n{by_source(matrices, folder)}")
    publish("figures.md", "adapters", text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
