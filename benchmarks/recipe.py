"""A first `harness check` of a trained model in Q4_K_M, beside llama.cpp's KL recipe, with the time of each step.

python -m benchmarks.recipe FOLDER [MODEL ...]      writes its tables into docs/figures.md, if both models have run

HARNESS_LLAMA_CPP has to name a llama.cpp that was built for this CPU, with llama-perplexity and llama-quantize.
FOLDER keeps the GGUF files. Leave the machine alone meanwhile.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

from benchmarks.billion import CORRECTIONS, DENSE, MIXTURE
from benchmarks.common import hardware, publish, table
from benchmarks.large_models import converting, tool
from benchmarks.size import CHUNK_TOKENS, CHUNKS, harness, planned
from benchmarks.usage import Usage, measure
from harness.support.spelling import size

STEP_TIMES = "steps.json"


@dataclass
class Measured:
    recipe: Usage
    check: Usage
    plan: list[str]  # its memory, disk and time
    announced: str  # the time in the first line of the run
    steps: Counter[str]  # seconds


def make_files(model: str, source: Path, folder: Path) -> None:
    if not (folder / "Q4_K_M.gguf").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(converting(source, folder / "BF16.gguf"), check=True, capture_output=True)
        line = [tool("llama-quantize"), *CORRECTIONS.get(model, ()), "BF16.gguf", "partial.gguf", "Q4_K_M"]
        subprocess.run(line, cwd=folder, check=True, capture_output=True)
        (folder / "partial.gguf").rename(folder / "Q4_K_M.gguf")


def run(command: list, folder: Path) -> Usage:
    usage = measure(command, folder, log := folder.with_suffix(".log"))
    assert usage.status == 0, f"The command ended with status {usage.status}. See {log}."
    return usage


def recipe(folder: Path) -> Usage:
    """Its two runs of llama-perplexity. The time to convert the model to BF16 is left out."""
    (own := folder / "recipe").mkdir(exist_ok=True)
    (folder / "text.txt").write_text(" ".join(" ".join(topics.values()).split())[: 8 * CHUNKS * CHUNK_TOKENS])
    line = [tool("llama-perplexity"), "-f", folder / "text.txt", "-c", CHUNK_TOKENS, "--chunks", CHUNKS]
    line += ["-t", len(os.sched_getaffinity(0)), "--kl-divergence-base", "logits"]
    saved = run([*line, "-m", folder / "BF16.gguf"], own)
    compared = run([*line, "-m", folder / "Q4_K_M.gguf", "--kl-divergence"], own)
    shutil.rmtree(own)
    return Usage(saved.seconds + compared.seconds, max(saved.memory, compared.memory), saved.disk)


def measured(model: str, root: Path) -> Measured:
    source = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*"))
    make_files(model, source, folder := root / Path(model).name)
    shutil.rmtree(own := folder / "check", ignore_errors=True)
    own.mkdir()
    line = harness("check", model, folder / "Q4_K_M.gguf")
    line[line.index("harness")] = "benchmarks.step_times"
    check = run(line, own)
    announced = re.findall(r"takes about (\S+ \w+)", own.with_suffix(".log").read_text())[0]
    steps = Counter[str](json.loads((own / STEP_TIMES).read_text()))
    return Measured(recipe(folder), check, planned(model, folder / "Q4_K_M.gguf", folder=own), announced, steps)


def tables(results: dict[str, Measured]) -> str:
    each, names = results.values(), [Path(model).name for model in results]
    times = [
        ["The recipe", *(f"{x.recipe.seconds:.0f} s" for x in each)],
        ["A first `check`", *(f"{x.check.seconds:.0f} s" for x in each)],
        ["As a share of the recipe's time", *(f"{x.check.seconds / x.recipe.seconds:.2f}" for x in each)],
        ["Time by `plan`, and by the run's first line", *(f"{x.plan[2]}, {x.announced}" for x in each)],
        ["Memory of the `check`, and by `plan`", *(f"{size(x.check.memory)}, {x.plan[0]}" for x in each)],
    ]
    steps = [[step, *(f"{x.steps[step]:.1f} s" for x in each)] for step in sum((x.steps for x in each), Counter[str]())]
    return "\n\n".join([hardware(), table(["", *names], times), table(["Step of the `check`", *names], steps)])


def main(folder: str, *names: str) -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    models = [model for model in (MIXTURE, DENSE) if Path(model).name in names or not names]
    print(text := tables({model: measured(model, Path(folder).resolve()) for model in models}))
    if not names:
        publish("figures.md", "recipe", text)


if __name__ == "__main__":
    main(*sys.argv[1:])
