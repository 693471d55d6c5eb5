"""Trained models of over a billion parameters, as files, on llama-server and as a quantized checkpoint.

python -m benchmarks.billion FOLDER [MODEL ...]      writes its table into docs/figures.md, once both have run

FOLDER keeps the files that it makes, and each model's rows. It needs llama.cpp's programs, built for this CPU.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

from benchmarks.common import hardware, publish, table
from benchmarks.same_model import check, run
from harness.report.model import load_report
from tests.planted import schemes
from tests.servers import running

MIXTURE, DENSE = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CHUNKS = 4  # of 512 tokens, for the importance matrix
# llama.cpp's converter names a pre-tokenizer that splits digits first, which this model's does not.
CORRECTIONS = {MIXTURE: ("--override-kv", "tokenizer.ggml.pre=str:gpt-2")}


def gguf_files(model: str, source: Path) -> Iterator[Path]:
    whole, matrix, text = (Path(f"{Path(model).name}{end}") for end in ("-BF16.gguf", "-imatrix.gguf", ".txt"))
    if not matrix.exists():
        run(
            sys.executable, running.LLAMA_CPP / "convert_hf_to_gguf.py", source, "--outtype", "bf16", "--outfile", whole
        )
        text.write_text(" ".join(" ".join(topics.values()).split()))
        run(running.LLAMA_CPP / "llama-imatrix", "-m", whole, "-f", text, "--chunks", CHUNKS, "--no-ppl", "-o", matrix)
    for kind in ("Q8_0", "Q4_K_M", "IQ4_XS"):
        if not (file := Path(f"{Path(model).name}-{kind}.gguf").resolve()).exists():
            run(
                running.LLAMA_CPP / "llama-quantize",
                "--imatrix",
                matrix,
                *CORRECTIONS.get(model, ()),
                whole,
                file,
                kind,
            )
        yield file


def rows(model: str) -> Iterator[list[object]]:
    def row(name: str, *target: object) -> list[object]:
        status, _ = check(model, *target)
        cells = load_report(Path(f"report-{os.getpid()}")).cells
        passed, used = sum(cell.verdict == "pass" for cell in cells), max(cell.used or 0 for cell in cells)
        return [Path(model).name, name, status, f"{passed} of {len(cells)}", f"{used:.0%}"]

    source = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*"))
    for file in gguf_files(model, source):
        yield row(kind := file.stem.rpartition("-")[2], file)
        if kind == "Q4_K_M":
            with running.llama_server(file, "-t", os.cpu_count()) as url:
                yield row(f"{kind} on llama-server", url, *(["--skip", "tool-calls"] if model == MIXTURE else []))
    if model == DENSE:
        yield row("CTranslate2 int8", "--dtypes", "int8")
    else:
        if not Path("FP8").exists():
            schemes.quantize(source, Path.cwd(), "FP8")
        yield row("FP8 by llm-compressor", Path("FP8").resolve())


def main(folder: str, *names: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    kept = {model: Path(f"{Path(model).name}.json") for model in (MIXTURE, DENSE)}
    for model in (model for model in kept if Path(model).name in names or not names):
        kept[model].write_text(json.dumps(list(rows(model))))
    if all(file.exists() for file in kept.values()):
        header = ["Model", "Target", "Exit status", "Cells that passed", "Largest share of the limit"]
        every = [row for file in kept.values() for row in json.loads(file.read_text())]
        publish("figures.md", "billion", f"{hardware()}\n\n{table(header, every)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
