"""A first `harness check` of a Q4_K_M file, beside the KL recipe of llama.cpp's users, and what `plan` foresaw.

python -m benchmarks.size FOLDER [0.5 3 8]     writes its tables into docs/figures.md

It takes hours, and 45 GiB of disk at 8 billion parameters. Each step's figures are kept in FOLDER, so it can be
stopped and run again. Delete the folder afterwards.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import gguf
import numpy as np

from benchmarks.common import DOCS, hardware, publish, table
from benchmarks.large_models import LLAMAS, converting, quantize, seeded, tool
from benchmarks.usage import Usage, measure
from harness.support.spelling import duration, size

LIMITS = {"0.5": "1.75GiB", "3": "8GiB", "8": "8GiB"}
ESTIMATED = {"70 billion": LLAMAS["70"], "120 billion, gpt-oss": {"model_type": "gpt_oss"}}
CHUNKS, CHUNK_TOKENS = 16, 512
CHUNKS_RUN = {"3": 4, "8": 4}  # llama-perplexity takes four at a time, and each four take as long


def once(name: str, command: list, folder: Path, status: int = 0) -> Usage:
    """The figures and the output of a step lie beside its folder."""
    kept, log = folder.parent / f"{name}.json", folder.parent / f"{name}.log"
    if not kept.exists():
        folder.mkdir(exist_ok=True)
        usage = measure(command, folder, log)
        assert usage.status == status, f"{name} ended with status {usage.status}. See {log}."
        kept.write_text(json.dumps(asdict(usage)))
    return Usage(**json.loads(kept.read_text()))


def make(billions: str, folder: Path) -> Usage:
    """The model and its Q4_K_M file. Returns the recipe's first step, whose BF16 file the quantizer reads too."""
    folder.mkdir(parents=True, exist_ok=True)
    model, whole = seeded(LLAMAS[billions], folder / "model"), folder / "recipe/BF16.gguf"
    converted = once("convert", converting(model, whole), whole.parent)
    if not (folder / "Q4_K_M.gguf").exists():
        quantize(whole, folder / "partial.gguf")
        (folder / "partial.gguf").rename(folder / "Q4_K_M.gguf")
    return converted


def recipe(billions: str, folder: Path) -> Usage:
    converted, own, chunks = make(billions, folder), folder / "recipe", CHUNKS_RUN.get(billions, CHUNKS)
    (folder / "text.txt").write_text("\n".join(page.read_text() for page in sorted(DOCS.glob("*.md"))))
    line = [tool("llama-perplexity"), "-f", folder / "text.txt", "-c", CHUNK_TOKENS, "--chunks", chunks]
    line += ["-t", len(os.sched_getaffinity(0)), "--kl-divergence-base", "logits"]
    saved = once("logits", [*line, "-m", "BF16.gguf"], own)
    (own / "BF16.gguf").unlink(missing_ok=True)
    compared = once("divergence", [*line, "-m", folder / "Q4_K_M.gguf", "--kl-divergence"], own)
    loading = sum(_loading_seconds(folder / f"{name}.log") for name in ("logits", "divergence"))
    seconds = converted.seconds + loading + (saved.seconds + compared.seconds - loading) * CHUNKS / chunks
    memory = max(x.memory for x in (converted, saved, compared))
    return Usage(seconds, memory, converted.disk + saved.disk * CHUNKS // chunks)


def _loading_seconds(log: Path) -> float:
    return float(re.findall(r"load time = +([\d.]+) ms", log.read_text(errors="replace"))[0]) / 1000


def harness(*arguments: object) -> list:
    """With a cache of its own in the folder that it runs in, so that it is a first run and all it writes is counted."""
    return ["env", "HARNESS_CACHE=cache", sys.executable, "-m", "harness", *arguments]


def check(billions: str, folder: Path) -> Usage:
    line = harness("check", folder / "model", folder / "Q4_K_M.gguf", "--max-memory", LIMITS[billions])
    return once("check", line, folder / "check")


def planned(*arguments: object, folder: Path) -> list[str]:
    """The memory, disk and time that `plan` gives."""
    done = subprocess.run(list(map(str, harness("plan", *arguments))), cwd=folder, capture_output=True, text=True)
    patterns = (r"Memory: (.+?iB)", r"Disk: (.+?iB)", r"Time: about (\S+ \w+)")
    return [re.findall(pattern, done.stdout)[0] for pattern in patterns]


def faults(billions: str, folder: Path) -> list[list[str]]:
    """Each is planted in a copy of the sound file."""
    rows, copy = [], folder / "faulty.gguf"
    for name, (title, plant, cause) in FAULTS.items():
        if not (folder / f"{name}.json").exists():
            plant(gguf.GGUFReader(shutil.copyfile(folder / "Q4_K_M.gguf", copy), "r+"))
        line = harness("check", folder / "model", copy, "--max-memory", LIMITS[billions])
        usage = once(name, line, folder / name, status=1)
        assert cause in (folder / f"{name}.log").read_text(), name
        rows.append([title, "fails", *figures(usage)])
    copy.unlink(missing_ok=True)
    return rows


def move_the_rope_base(file: gguf.GGUFReader) -> None:
    field = file.fields["llama.rope.freq_base"]
    field.parts[field.data[0]][0] *= 1.01


def scale_a_late_matrix(file: gguf.GGUFReader) -> None:
    """A block of Q4_K starts with its two scales."""
    late = [x for x in file.tensors if x.name.endswith("ffn_up.weight")][-3]
    assert late.tensor_type.name == "Q4_K"
    late.data.reshape(-1, 144).view(np.float16)[:, :2] *= np.float16(1.05)


FAULTS = {
    "rope": ("its RoPE base 1% off", move_the_rope_base, "rope.freq_base is 505"),
    "scaled": ("a late matrix scaled by 1.05", scale_a_late_matrix, "up_proj.weight is scaled by 1.0"),
}


def figures(usage: Usage) -> list[str]:
    return [size(usage.memory), size(usage.disk), duration(usage.seconds)]


def main(root: Path, sizes: list[str]) -> None:
    rows = []
    for billions in sizes:
        folder, limit = root / billions, LIMITS[billions]
        rows.append([f"{billions} billion", "The KL recipe", "", *figures(recipe(billions, folder))])
        rows.append(["", f"`check --max-memory {limit}`", "passes", *figures(check(billions, folder))])
        rows.append(["", "`plan` for that", "", *planned("model", "Q4_K_M.gguf", "--max-memory", limit, folder=folder)])
        rows += [["", f"With {title}", *rest] for title, *rest in (faults(billions, folder) if billions == "8" else ())]
    for title, architecture in ESTIMATED.items():
        (folder := root / "estimated").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(architecture | {"dtype": "bfloat16"}))
        # Without repacking, a file of any size and type takes the same memory.
        line = ".", root / sizes[0] / "Q4_K_M.gguf", "--max-memory", "8GiB"
        rows.append([title, "`plan --max-memory 8GiB`, an estimate", "", *planned(*line, folder=folder)])
    print(text := f"{hardware()}\n\n{table(['Parameters', 'What ran', 'Verdict', 'Memory', 'Disk', 'Time'], rows)}")
    publish("figures.md", "size", text)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or list(LIMITS))
