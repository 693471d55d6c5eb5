"""Trained models that are poor, ruined or wrong, as files and on servers. It needs llama.cpp's programs and Ollama.

python -m benchmarks.same_model FOLDER [ruined] [coarse] [smallest]      writes those tables into docs/figures.md

FOLDER keeps the files that it makes. If it has a folder GPTQ, which tests/quantize.py makes, that is checked too.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import numpy as np
import safetensors.numpy
import safetensors.torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks.common import publish, table
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.report.model import CellResult, load_report
from tests.helpers import artifact_of
from tests.models import MINILM, SMOLLM2
from tests.planted.checkpoints import with_adapter
from tests.planted.ruined import noise_in, outliers
from tests.quantize_onnx import quantized_export
from tests.servers import running

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ADAPTER_SIZES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05)  # shares of each matrix's norm
Change = Callable[[dict[str, Any]], None]


def check(*arguments: object) -> tuple[int, CellResult]:
    """The exit status, and the cell that decides it."""
    folder = f"report-{os.getpid()}"
    line = [sys.executable, "-m", "harness", "check", *map(str, arguments), "--report-dir", folder]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode != 2, done.stderr
    cells = load_report(Path(folder)).cells
    cell = next((cell for cell in cells[::-1] if cell.verdict != "pass"), cells[-1])
    print(*arguments, done.returncode, cell.verdict, cell.reason[:200], sep=" | ", flush=True)
    return done.returncode, cell


def run(*line: object) -> None:
    subprocess.run(list(map(str, line)), check=True, capture_output=True)


def model(name: str = "smol", change: Change | None = None) -> Path:
    if not (folder := Path(name)).exists():
        shutil.copytree(snapshot_download(**SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"]), folder)
        if change:
            tensors = {
                x: y.float().numpy() for x, y in safetensors.torch.load_file(folder / "model.safetensors").items()
            }
            change(tensors)
            safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def quantized(kind: str, source: Path | None = None) -> Path:
    prefix = f"{source.name}-" if source else ""
    if not (whole := Path(f"{prefix}F32.gguf")).exists():
        script = running.LLAMA_CPP / "convert_hf_to_gguf.py"
        run(sys.executable, script, source or model(), "--outtype", "f32", "--outfile", whole)
    if not (file := Path(f"{prefix}{kind}.gguf")).exists():
        run(running.LLAMA_CPP / "llama-quantize", whole, file, kind)
    return file.resolve()


def ruined() -> tuple[list[str], Iterator[list[object]]]:
    def targets() -> Iterator[tuple[str, list[object]]]:
        yield "SmolLM2 in Q2_K", [model(), quantized("Q2_K")]
        yield from [("SmolLM2 in GPTQ, 4 bits", [model(), "GPTQ"])] if Path("GPTQ").exists() else []
        yield (
            "SmolLM2 with outliers in every 96th channel, in CTranslate2's int8",
            [model("loud", outliers(96)), "--dtypes", "int8"],
        )
        with Pool(1) as pool:
            _, export = pool.wait(artifact_of({"model": MINILM}, {"backend": "onnxruntime"}, pool, Settings()))
        paragraphs = [" ".join(text.split())[:600] for text in list(topics.values())[:12]]
        ids = transformers.AutoTokenizer.from_pretrained(MINILM)(paragraphs).input_ids
        for scheme, name in (
            ("products", "only its matrix multiplications"),
            ("defaults", "`quantize_static`'s defaults"),
        ):
            if not Path(scheme).exists():
                quantized_export(export, Path(scheme), scheme, ids)
            yield f"MiniLM in static int8, with {name}", [MINILM, scheme]
        yield "ms-marco-MiniLM-L6-v2 from llama.cpp's converter", [RERANKER, "--engine", "llama.cpp"]

    def rows() -> Iterator[list[object]]:
        for name, arguments in targets():
            status, cell = check(*arguments)
            kl, changed = (f"{cell.kl:.2f}", f"{cell.changed_tokens:.0%}") if cell.quality else ("", "")
            yield [name, kl, changed, f"{cell.worst_cosine:.2f}" if cell.worst_cosine else "", cell.verdict, status]

    return ["Model", "Mean KL", "Top tokens changed", "Worst cosine", "Verdict", "Exit status"], rows()


@contextlib.contextmanager
def out_of_reach(file: Path, *flags: object, name: str = "") -> Iterator[str]:
    (link := Path(f"served-{os.getpid()}-{name or file.name}").resolve()).hardlink_to(file)
    with running.llama_server(link, *flags) as url:
        link.unlink()
        yield url


@contextlib.contextmanager
def on_ollama(file: Path) -> Iterator[str]:
    """With the lines for its Modelfile that a first check advises."""
    lines = "\nPARAMETER num_thread 1"
    with running.ollama(Path("home").resolve(), {"smol": f'FROM {file}{lines}\nTEMPLATE "{{{{ .Prompt }}}}"'}) as url:
        advice = [str(probe.advice) for probe in check(model(), url)[1].probes]
    with running.ollama(Path("home").resolve(), {"smol": running.fixed_modelfile(advice, file) + lines}) as url:
        yield url


def coarse() -> tuple[list[str], Iterator[list[object]]]:
    halved, tenth = ["--rope-scaling", "linear", "--rope-scale", 2], ["--rope-freq-base", 10_000]
    noise, tuned = model("noise", noise_in("q_proj")), model("tuned", with_adapter(0.03))
    here, named, unnamed = "On this host", "Out of reach", "Out of reach, with no type in its name"
    servers: list[tuple[str, str, Callable[[], Any]]] = [
        ("Q4_K_M", here, lambda: running.llama_server(quantized("Q4_K_M"))),
        ("Q4_K_M, on Ollama", here, lambda: on_ollama(quantized("Q4_K_M"))),
        ("Q4_0, positions halved", here, lambda: running.llama_server(quantized("Q4_0"), *halved)),
        ("Q2_K, `attn_q` noise", here, lambda: running.llama_server(quantized("Q2_K", noise))),
        ("Q4_0", named, lambda: out_of_reach(quantized("Q4_0"))),
        ("Q4_0, positions halved", named, lambda: out_of_reach(quantized("Q4_0"), *halved)),
        ("Q4_0, RoPE base ÷ 10", named, lambda: out_of_reach(quantized("Q4_0"), *tenth)),
        ("Q4_0, a fine-tune of 3%", named, lambda: out_of_reach(quantized("Q4_0", tuned))),
        ("Q2_K, `attn_q` noise", named, lambda: out_of_reach(quantized("Q2_K", noise))),
        ("Q4_0", unnamed, lambda: out_of_reach(quantized("Q4_0"), name="model.gguf")),
        ("Q2_K", unnamed, lambda: out_of_reach(quantized("Q2_K"), name="model.gguf")),
    ]

    def rows() -> Iterator[list[object]]:
        for name, place, start in servers:
            with start() as url:
                status, cell = check(model(), url)
            slopes = next((probe.ratios for probe in cell.probes if probe.subject == "signature"), {})
            yield [name, place, cell.verdict, status, limit_of(cell), " and ".join(f"{x:.2f}" for x in slopes.values())]

    return ["Served", "Its file", "Verdict", "Exit status", "Limit, in nats", "Slopes on the two signatures"], rows()


def limit_of(cell: CellResult) -> str:
    return next((f"{x.sharpness.hides_below:.2g}" for x in cell.probes if x.subject == "prompts" and x.sharpness), "")


def write_adapter(file: Path) -> None:
    """Of rank 8. At a scale of 1 it moves each matrix by its own norm."""
    writer, random = gguf.GGUFWriter(file, "llama"), np.random.default_rng(1)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    for tensor in gguf.GGUFReader(quantized("F32")).tensors:
        if tensor.name.startswith("blk.") and (weight := tensor.data).ndim == 2:
            first, second = (random.standard_normal(x, np.float32) for x in ((8, weight.shape[1]), (len(weight), 8)))
            writer.add_tensor(f"{tensor.name}.lora_a", first)
            writer.add_tensor(
                f"{tensor.name}.lora_b", second * (np.linalg.norm(weight) / np.linalg.norm(second @ first))
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def smallest() -> tuple[list[str], Iterator[list[object]]]:
    write_adapter(adapter := Path("adapter.gguf").resolve())

    def rows() -> Iterator[list[object]]:
        for kind, first in (("F32", 0), ("Q8_0", 3), ("Q6_K", 2), ("Q4_K_M", 3), ("Q4_0", 3), ("Q2_K", 3)):
            limit = ""
            for size in ADAPTER_SIZES[first:]:
                with out_of_reach(quantized(kind), "--lora-scaled", f"{adapter}:{size}") as url:
                    status, cell = check(model(), url)
                if status:
                    passes = "" if limit else " or less"
                    yield [kind, limit, f"{size:.1%}{passes}", f"{cell.verdict}, {status}"]
                    break
                limit = limit_of(cell)
            else:
                yield [kind, limit, "none", ""]

    return ["Served as", "Limit, in nats", "Smallest adapter that does not exit 0", "Its verdict and status"], rows()


def main(folder: str, *names: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    for part in (ruined, coarse, smallest):
        if part.__name__ in names or not names:
            header, rows = part()
            publish("figures.md", part.__name__, table(header, list(rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
