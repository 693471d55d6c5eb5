"""`harness check` against the plain script, and how it grows with the prompts.

python -m benchmarks.speed      writes its table into docs/figures.md; leave the machine alone meanwhile
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import DOCS, hardware, publish, table

MODEL = "google/flan-t5-small"
TASKS = ("Write a long story about", "Explain in detail the history of", "Write a poem about", "Describe at length")
TOPICS = ("the sea", "a railway", "bread", "the printing press")
WIDE = """
[reference.architecture]
model_type = "llama"
vocab_size = 256000
hidden_size = 64
intermediate_size = 128
num_hidden_layers = 2
num_attention_heads = 4

[inputs]
file = "../{}"

[variants.ct2]
backend = "ctranslate2"
"""


def measure(*arguments: object, cwd: Path, repeats: int = 1) -> tuple[float, int]:
    """The best time, and the peak of the summed resident memory of all its processes."""
    best, peak = float("inf"), 0
    for _ in range(repeats):
        started = time.perf_counter()
        process = psutil.Popen([sys.executable, *map(str, arguments)], cwd=cwd, stdout=subprocess.DEVNULL)
        while True:
            try:
                assert process.wait(0.1) == 0, arguments
                break
            except psutil.TimeoutExpired:
                peak = max(peak, resident(process))
        best = min(best, time.perf_counter() - started)
    return best, peak


def resident(process: psutil.Process) -> int:
    try:
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    except psutil.Error:
        return 0


def main(folder: Path) -> None:
    os.environ["HARNESS_CACHE"] = str(folder / "cache")
    prompts = [f"{task} {topic}." for task, topic in itertools.product(TASKS, TOPICS)]
    for count in (16, 160):
        lines = [prompt.replace(".", f", part {n}." if n else ".") for n in range(count // 16) for prompt in prompts]
        (folder / f"{count}.txt").write_text("\n".join(lines))
        (folder / "cases").mkdir(exist_ok=True)
        (folder / f"cases/wide{count}.toml").write_text(WIDE.format(f"{count}.txt"))
    measure("-m", "ctranslate2.converters.transformers", "--model", MODEL, "--output_dir", "converted", cwd=folder)

    def check(count: int, repeats: int = 1) -> tuple[float, int]:
        line = ("-m", "harness", "check", MODEL, "converted", "--prompts", f"{count}.txt", "--device", "cpu")
        return measure(*line, cwd=folder, repeats=repeats)

    script, _ = measure(
        Path(__file__).with_name("plain_script.py"), MODEL, "converted", "16.txt", cwd=folder, repeats=2
    )
    first, (warm, memory) = check(16)[0], check(16, 2)
    (rank,) = json.loads((folder / "reports/latest/report.json").read_text())["cells"][0]["by_rank"]
    engine = rank["load_seconds"] + rank["probe_seconds"]
    check(160)
    grown = {"flan-t5-small": ((warm, memory), check(160))}
    grown["a vocabulary of 256,000"] = tuple(
        [measure("-m", "harness", "run", f"wide{count}", cwd=folder) for _ in range(2)][1] for count in (16, 160)
    )
    helping, _ = measure("-m", "harness", "--help", cwd=folder, repeats=3)
    collecting, _ = measure("-m", "pytest", "cases", "--ranks", 2, "--collect-only", cwd=DOCS.parent, repeats=3)
    rows = [
        ["The plain script", f"{script:.1f} s", ""],
        ["`check`, golden cached", f"{warm:.1f} s: {script / warm:.1f} times as fast", "3 times as fast"],
        ["`check`, first use", f"{first:.1f} s: {first / script:.1f} times as long", "1.5 times as long"],
        ["The harness's own share of the cached run", f"{1 - engine / warm:.0%}", "20%"],
        *(
            [
                f"10 times the prompts, {name}",
                f"{b[0] / a[0]:.1f} times the time, {b[1] / a[1]:.2f} the memory",
                "10, 1.3",
            ]
            for name, (a, b) in grown.items()
        ),
        ["`harness --help`", f"{helping:.2f} s", "0.5 s"],
        ["Collecting `cases/`", f"{collecting:.1f} s", "2 s"],
    ]
    print(text := f"{hardware()}\n\n{table(['', 'Measured', 'Aim'], rows)}")
    publish("figures.md", "speed", text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
