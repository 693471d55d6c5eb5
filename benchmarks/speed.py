"""`harness check` against the plain script: warm, at first use, and on a busy machine.

python -m benchmarks.speed           writes its table into docs/figures.md; leave the machine alone meanwhile
python -m benchmarks.speed scaling   how it grows with the prompts
"""

import compileall
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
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


def set_up(folder: Path) -> None:
    os.environ["HARNESS_CACHE"] = str(folder / "cache")
    compileall.compile_dir(DOCS.parent / "harness", quiet=1)  # as pip does, and did for the script's libraries
    prompts = [f"{task} {topic}." for task, topic in itertools.product(TASKS, TOPICS)]
    for count in (16, 160):
        lines = [prompt.replace(".", f", part {n}." if n else ".") for n in range(count // 16) for prompt in prompts]
        (folder / f"{count}.txt").write_text("\n".join(lines))
        (folder / "cases").mkdir(exist_ok=True)
        (folder / f"cases/wide{count}.toml").write_text(WIDE.format(f"{count}.txt"))
    measure("-m", "ctranslate2.converters.transformers", "--model", MODEL, "--output_dir", "converted", cwd=folder)


def check(folder: Path, count: int, repeats: int = 1) -> tuple[float, int]:
    line = ("-m", "harness", "check", MODEL, "converted", "--prompts", f"{count}.txt", "--device", "cpu")
    return measure(*line, cwd=folder, repeats=repeats)


@contextlib.contextmanager
def busy(processes: int) -> Iterator[None]:
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(processes)]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def aims(folder: Path) -> list[list[str]]:
    plain = Path(__file__).with_name("plain_script.py")
    script, _ = measure(plain, MODEL, "converted", "16.txt", cwd=folder, repeats=2)
    first, warm = check(folder, 16)[0], check(folder, 16, 2)[0]
    (rank,) = json.loads((folder / "reports/latest/report.json").read_text())["cells"][0]["by_rank"]
    with busy(2):
        crowded = check(folder, 16)[0]
    whisper, _ = measure("-m", "harness", "check", "openai/whisper-tiny", "--device", "cpu", cwd=folder)
    parts = f"{rank['load_seconds']:.1f} s loading, {rank['probe_seconds']:.1f} s in the engine"
    return [
        ["The plain script", f"{script:.1f} s", ""],
        ["`check`, warm", f"{warm:.1f} s: {script / warm:.1f} times as fast ({parts})", "2.6 times as fast"],
        ["`check`, first use", f"{first:.1f} s: {first / script:.1f} times as long", "No longer"],
        [
            "`check`, beside two busy processes",
            f"{crowded:.1f} s: {crowded / warm:.1f} times as long as alone",
            "2.5 times",
        ],
        ["whisper-tiny's first use, with converting", f"{whisper:.1f} s", ""],
    ]


def scaling(folder: Path) -> list[list[str]]:
    def wide(count: int) -> tuple[float, int]:
        return measure("-m", "harness", "run", f"wide{count}", cwd=folder)

    rows = []
    for name, run in (("flan-t5-small", partial(check, folder)), ("a vocabulary of 256,000", wide)):
        few, many = ([run(count) for _ in range(2)][1] for count in (16, 160))
        grown = f"{many[0] / few[0]:.1f} times the time, {many[1] / few[1]:.2f} the memory"
        rows.append([f"10 times the prompts, {name}", grown, "10, 1.3"])
    helping, _ = measure("-m", "harness", "--help", cwd=folder, repeats=3)
    collecting, _ = measure("-m", "pytest", "cases", "--ranks", 2, "--collect-only", cwd=DOCS.parent, repeats=3)
    return [
        *rows,
        ["`harness --help`", f"{helping:.2f} s", "0.5 s"],
        ["Collecting `cases/`", f"{collecting:.1f} s", "2 s"],
    ]


if __name__ == "__main__":
    section, rows_of = ("scaling", scaling) if sys.argv[1:] == ["scaling"] else ("speed", aims)
    with tempfile.TemporaryDirectory() as scratch:
        set_up(Path(scratch))
        print(text := f"{hardware()}\n\n{table(['', 'Measured', 'Aim'], rows_of(Path(scratch)))}")
    publish("figures.md", section, text)
