"""Images and heads on trained models.

python -m benchmarks.images [resizing] [smolvlm] [heads]      writes those tables in docs/figures.md
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import publish, table
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.golden.noise import rms
from harness.images.pixels import compare_tiles
from harness.reference.vision.prompts import SIZES, built_in
from harness.report.model import CellResult
from harness.runner.run import Run
from tests.helpers import artifact_of, make_case
from tests.planted.artifacts import edited_export
from tests.servers.running import SLOWEST

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
HEADS = ("dslim/bert-base-NER", "distilbert/distilbert-base-cased-distilled-squad", "google/vit-base-patch16-224")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RESIZING = {"verdict": "drift", "probes": ["image-padding", "image-resizing"], "reason": "llama.cpp's resizing"}
ON_THE_SERVER = [
    {"verdict": "mismatch", "probes": ["image-layout"], "reason": "llama-server's space"},
    RESIZING | {"probes": ["image-pixels"]},  # the same padding and filter, which show in a server only as a whole
]
PAGE, SIDE = "figures.md", 448


def resizing() -> str:
    """Pillow against torch, which torchvision calls, and against its own other filters."""
    import torch
    from PIL import Image

    def by_pillow(picture: np.ndarray, resample: int) -> np.ndarray:
        return np.array(Image.fromarray(picture).resize((SIDE, SIDE), resample), np.float32).transpose(2, 0, 1)

    def by_torch(picture: np.ndarray, mode: str, dtype: torch.dtype) -> np.ndarray:
        values = torch.tensor(picture).permute(2, 0, 1)[None].to(dtype)
        resized = torch.nn.functional.interpolate(values, SIDE, mode=mode, antialias=True)
        return resized[0].float().clamp(0, 255).round().numpy()

    def shift(picture: np.ndarray) -> list[np.ndarray]:
        return [by_pillow(np.pad(picture, ((1, 0), (1, 0), (0, 0)), "edge")[:-1, :-1], Image.Resampling.BICUBIC)]

    pictures, filters = (
        [built_in(*size) for size in SIZES],
        {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC},
    )
    pairs = {
        f"Pillow and torch, {mode}, in {str(dtype).removeprefix('torch.')}": [
            rms(by_pillow(x, resample) - by_torch(x, mode, dtype)) for x in pictures
        ]
        for mode, resample in filters.items()
        for dtype in (torch.uint8, torch.float32)
    }
    for name, other in {"bilinear": Image.Resampling.BILINEAR, "Lanczos": Image.Resampling.LANCZOS}.items():
        pairs[f"bicubic and {name}"] = [
            rms(by_pillow(x, Image.Resampling.BICUBIC) - by_pillow(x, other)) for x in pictures
        ]
    for offset in np.arange(0.5, 5, 0.5):
        tiles = [by_pillow(x, Image.Resampling.BICUBIC) for x in pictures]
        found = [compare_tiles([y], [y + offset], lambda x=x: shift(x)) for x, y in zip(pictures, tiles, strict=True)]
        print(offset, {difference.aspect.value for each in found for difference in each.differences})
    rows = [[name, f"{min(errors):.2f}", f"{max(errors):.2f}"] for name, errors in pairs.items()]
    return table(["Resized by", "Least", "Most"], rows)


def cells_of(pool: Pool, settings: Settings, model: str, variants: dict, **inputs: object) -> list[CellResult]:
    case = make_case(Path(model).name, {"reference": {"model": model}, "inputs": inputs, "variants": variants})
    cells = Run(pool, settings).run_cases([case]).cells
    for cell in cells:
        faults = [f"{x.subject}: {x.reason}" for x in cell.probes if x.verdict.is_fault]
        print(model, cell.id, cell.verdict, cell.failed, cell.reason, faults, cell.not_examined, cell.clues, flush=True)
    return cells


def smolvlm(pool: Pool, settings: Settings, _: Path) -> str:
    def gguf(kind: str, *dtypes: str) -> dict:
        return {"backend": "llama.cpp", "convert": {"quantization": kind}, "dtypes": dtypes, "xfail": RESIZING}

    server = {"backend": "llama-server", "convert": {"quantization": "Q8_0"}, "skip": SLOWEST, "xfail": ON_THE_SERVER}
    variants = {"F32": gguf("F32", "float32"), "Q8_0": gguf("Q8_0", "float32", "int8"), "llama-server": server}
    rows = []
    for cell in cells_of(pool, settings, SMOLVLM, variants):
        links = {x.subject: f"{x.reason}: {x.used:.0%}" for x in cell.probes if x.used and x.verdict == "pass"}
        faults = ", ".join(f"`{x.subject}`" for x in cell.probes if x.verdict.is_fault)
        name = f"{cell.precision} on {cell.backend}"
        rows.append([name, f"`{cell.verdict}`", faults, links.get("image-tower", "–"), links.get("image-decoder", "–")])
    return table(
        ["Cell", "Verdict", "Faults", "Tower, and share of its limit", "Decoder, and share of its limit"], rows
    )


def swap_two_labels(model: Any) -> None:
    """In the last stored matrix that the graph multiplies by."""
    import onnx

    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    product = [x for x in model.graph.node if x.op_type in ("MatMul", "Gemm") and x.input[1] in stored][-1]
    weights = onnx.numpy_helper.to_array(tensor := stored[product.input[1]]).copy()
    by_label = weights if product.op_type == "Gemm" else weights.T
    by_label[[0, 1]] = by_label[[1, 0]]
    tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))


def heads(pool: Pool, settings: Settings, folder: Path) -> str:
    def outcome(cell: CellResult) -> str:
        return (
            f"`{cell.verdict}` in `{cell.probes[cell.cause].subject}`"
            if cell.failed
            else f"`{cell.verdict}`, {cell.used:.0%}"
        )

    rows = []
    for model in HEADS:
        _, export = pool.wait(artifact_of({"model": model}, {"backend": "onnxruntime"}, pool, settings))
        wrong = edited_export(export, folder / "wrong", swap_two_labels)
        variants = {
            "float32": {"backend": "onnxruntime", "path": str(export)},
            "int8": {"backend": "onnxruntime", "convert": {"quantization": "int8"}, "dtypes": ["int8"]},
            "wrong": {"backend": "onnxruntime", "path": str(wrong)},
        }
        rows.append([Path(model).name, *map(outcome, cells_of(pool, settings, model, variants, long_cap=128))])
        shutil.rmtree(wrong)
    cells_of(pool, settings, RERANKER, {"stock": {"backend": "llama.cpp"}}, long_cap=128)
    return table(["ONNX export of", "float32", "int8", "Two labels swapped in its head"], rows)


def main() -> None:
    names = sys.argv[1:] or ["resizing", "smolvlm", "heads"]
    if "resizing" in names:
        publish(PAGE, "resizing", resizing())
    with tempfile.TemporaryDirectory() as folder, Pool(1) as pool:
        for section in (each for each in (heads, smolvlm) if each.__name__ in names):
            settings = Settings(device="cpu", report_dir=Path(folder, "report"))
            publish(PAGE, section.__name__, section(pool, settings, Path(folder)))


if __name__ == "__main__":
    main()
