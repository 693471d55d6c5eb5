"""SmolLM2-135M-Instruct on the four servers, sound and faulty.

`make test-servers` installs them. Run this where there is only loopback, as that target does, with the model's folder:
    python -m benchmarks.servers FOLDER [faulty] [llama-server] [Ollama] [SGLang] [vLLM]
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import publish, table
from harness.report.model import load_report
from tests.servers import running

WORK = Path("build/servers").resolve()
REFERENCE = WORK / "SmolLM2-135M-Instruct"
PARTS = ("faulty", "llama-server", "Ollama", "SGLang", "vLLM")
# In each of a server's two precisions: the first alone, and the others three at a time.
REPEATS = int(os.environ.get("REPEATS", 10))


def check(url, *flags, name="report"):
    name = f"{name}-{os.getpid()}"
    line = [sys.executable, "-m", "harness", "check", REFERENCE, url, "--goldens", WORK, "--report-dir", WORK / name]
    started = time.monotonic()
    done = subprocess.run([*line, *flags], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    (cell,) = load_report(WORK / name).cells
    if done.returncode:
        print(done.stdout, flush=True)
    return cell, time.monotonic() - started


def error_of(cell):
    return next(
        (x.reason.partition(" nats")[0].split()[-1] for x in cell.probes if x.subject == "prompts" and x.used), ""
    )


def repeated(url, *flags):
    first, seconds = check(url, *flags)
    print(f"Alone, and with any recording that it needed: {seconds:.0f} s")
    with ThreadPoolExecutor(3) as pool:
        cells = [first, *pool.map(lambda n: check(url, *flags, name=f"report-{n}")[0], range(1, REPEATS))]
    whole = sum(cell.verdict == "pass" for cell in cells)
    worst = f"{max(cell.used or 0 for cell in cells):.0%}"
    return [
        f"{whole} of {REPEATS}",
        error_of(first),
        f"{first.hides_below:.2g}",
        worst,
        first.requests,
    ]


def as_it_comes():
    with running.ollama(WORK / "home", {"smol": f"FROM {REFERENCE}\nPARAMETER num_thread 1"}) as url:
        return check(url, "--served-model", "smol")[0]


def faulty():
    comes = as_it_comes()
    (WORK / "advice.json").write_text(json.dumps([probe.advice for probe in comes.probes]))
    for probe in (probe for probe in comes.probes if probe.verdict.is_fault):
        yield "Ollama, as it comes", probe.reason
    template = json.loads((REFERENCE / "tokenizer_config.json").read_text())["chat_template"]
    (WORK / "doubled.jinja").write_text("{{ bos_token }}" + template)
    doubled = ["--chat-template-file", "build/servers/doubled.jinja"]
    caches = [["-fa", "on", "-ctk", kind, "-ctv", kind] for kind in ("q4_0", "q8_0")]
    rows = [
        ["--no-jinja", "--chat-template", "chatml"],
        doubled,
        ["--ignore-eos"],
        ["--repeat-penalty", "1.1"],
        *caches,
    ]
    for file, flags in [*(("F32", flags) for flags in rows), *(("Q8_0", flags) for flags in caches)]:
        with running.llama_server(WORK / f"{file}.gguf", *flags) as url:
            cell, _ = check(url)
        faults = list(
            dict.fromkeys(
                x.reason for x in cell.probes if x.verdict.is_fault and x.subject not in ("chat", "random", "long")
            )
        )
        passes = f"It passes, off by {error_of(cell)} nats RMS"
        yield (
            f"llama-server, {file}, `{' '.join(flags)}`",
            "; ".join([*faults, *cell.causes]) or (cell.reason if cell.failed else passes),
        )


def sound(server):
    for precision in ("F32", "Q8_0") if server in ("llama-server", "Ollama") else ("float32", "bfloat16"):
        file, flags = WORK / f"{precision}.gguf", []
        if server == "llama-server":
            started = running.llama_server(file)
        elif server == "Ollama":
            fixed = running.fixed_modelfile(json.loads((WORK / "advice.json").read_text()), file)
            started = running.ollama(
                WORK / "home", {"fixed": f"{fixed}\nPARAMETER num_thread 1"}, OLLAMA_NUM_PARALLEL="4"
            )
            flags = ["--served-model", "fixed"]
        else:
            started = {"SGLang": running.sglang, "vLLM": running.vllm}[server](REFERENCE, "--dtype", precision)
            flags = ["--dtypes", precision] if server == "vLLM" else []
        with started as url:
            yield server, precision, *repeated(url, *flags)


def main(folder, *parts):
    if not (WORK / "Q8_0.gguf").exists():
        shutil.copytree(folder, REFERENCE, dirs_exist_ok=True)  # Ollama refuses links
        convert = [sys.executable, running.LLAMA_CPP / "convert_hf_to_gguf.py", REFERENCE, "--outtype", "f32"]
        subprocess.run([*convert, "--outfile", WORK / "F32.gguf"], check=True, capture_output=True)
        quantize = [running.LLAMA_CPP / "llama-quantize", WORK / "F32.gguf", WORK / "Q8_0.gguf", "Q8_0"]
        subprocess.run(quantize, check=True, capture_output=True)
    for part in parts or PARTS:
        own = []
        for row in faulty() if part == "faulty" else sound(part):
            print(*row, sep=" | ", flush=True)
            own.append(row)
        (WORK / f"{part}.json").write_text(json.dumps(own))
    rows = {part: json.loads(file.read_text()) for part in PARTS if (file := WORK / f"{part}.json").exists()}
    header = ["Server", "Precision", "Whole passes", "Error", "Limit", "Most of a limit", "Requests"]
    publish("figures.md", "sound-servers", table(header, [x for part in rows if part != "faulty" for x in rows[part]]))
    publish("figures.md", "faulty-servers", table(["Server", "What the check says"], rows.get("faulty", [])))


if __name__ == "__main__":
    main(*sys.argv[1:])
