"""Planted faults against sound cells: what the harness catches, and what the usual rules would.

python -m benchmarks.power      writes its tables into docs/figures.md and docs/other-checks.md
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.common import a_few_at_a_time, hardware, publish, run_case, table
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.compare import limit
from harness.compare.logits import expected_sketches
from harness.core.trace import Trace, first_difference, load_trace
from harness.golden.golden import Golden
from harness.report.model import CellResult
from tests.helpers import make_case
from tests.models import BART, BERT, GPT2, LLAMA, M2M, T5, WHISPER
from tests.planted.catalogue import FAULTS, INPUTS, Fault, planted_case

DTYPES = ("float32", "bfloat16", "int8")
STORED = ("int8", "float16", "bfloat16")
SETTING, HELD_OUT = SEEDS = (0, 2)  # the multiples are set on one seed, and reported on the other
BAND = 5e-2  # nats, for the top five log-probabilities
SIZES = {key: LLAMA[key] for key in LLAMA if key not in ("model_type", "attention_bias")}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512}
SOUND = {
    "llama": LLAMA,
    "llama, linear RoPE": LLAMA | {"rope_theta": 1e5, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama 3 RoPE": LLAMA | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 8.0} | LLAMA3},
    "wide llama": LLAMA | {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "vocab_size": 4096},
    "qwen3": SIZES | {"model_type": "qwen3", "head_dim": 32},
    "gemma": SIZES | {"model_type": "gemma", "head_dim": 16},
    "gpt2": GPT2,
    "gpt_neox": SIZES | {"model_type": "gpt_neox"},
    "bloom": {"model_type": "bloom", "vocab_size": 512, "n_head": 4},
    "t5 1.1": T5,
    "t5": T5 | {"feed_forward_proj": "relu", "tie_word_embeddings": True, "relative_attention_max_distance": 256},
    "bart": BART,
    "m2m": M2M,
    "bert": BERT,
    "roberta": BERT | {"model_type": "roberta"},
    "whisper": WHISPER,
}
TASKS = {"bart": "translation", "m2m": "translation", "bert": "encoders", "roberta": "encoders", "whisper": "speech"}
SHARDED = ("llama", "qwen3", "t5 1.1")
OLD_CPU = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "CT2_FORCE_CPU_ISA": "AVX2"}
PLAIN_CPU = {"ONEDNN_MAX_CPU_ISA": "SSE41", "CT2_FORCE_CPU_ISA": "GENERIC"}


@dataclass
class Sample:
    name: str
    seed: int
    cell: CellResult
    flagged: dict[str, bool]
    fault: Fault | None = None


def sound_variants(name: str) -> dict[str, dict]:
    ct2 = {"backend": "ctranslate2"}
    return {
        "ct2": ct2 | {"dtypes": ["float32", "int8"]},
        "threads": ct2 | {"load": {"intra_threads": 2, "inter_threads": 2}},
        "avx2": ct2 | {"dtypes": ["float32", "int8"], "env": OLD_CPU},
        "generic": ct2 | {"env": PLAIN_CPU},
        "stored float16": ct2 | {"convert": {"quantization": "float16"}},
        "stored bfloat16": ct2 | {"convert": {"quantization": "bfloat16"}},
        "stored int8": ct2 | {"convert": {"quantization": "int8"}},
        "stored int8_float16": ct2 | {"convert": {"quantization": "int8_float16", "load_as_float16": True}},
        "transformers": {
            "backend": "transformers",
            "dtypes": ["float32", "bfloat16", "float16"],
            "tensor_parallel": name in SHARDED,
        },
    }


def usual_rules(trace: Trace, golden: Golden) -> dict[str, bool]:
    """As a plain script would apply them: one batch of the prompts, on rank 0."""
    if golden.facts.task not in ("decoder", "encoder-decoder"):
        return {}
    outputs, sketches = trace.probes["greedy"].outputs, trace.probes["batched"].sketches
    steps = [(output, first_difference(output, golden)) for output in outputs]
    close = banded = bool(sketches)
    for name, expected in expected_sketches(golden, sketches).items():
        actual, wanted = sketches[name].values[:, 1:33], expected.values[:, 1:33]
        close &= np.allclose(actual, wanted, rtol=1e-5, atol=1e-5)
        banded &= bool((np.abs(actual - wanted)[:, :5] <= BAND).all())
    return {
        "Equal greedy tokens": any(output.tokens != golden[output.entry].target for output in outputs),
        "Top-5 agreement": any(
            step is not None and output.tokens[step] not in golden[output.entry].ids[step, :5] for output, step in steps
        ),
        "`allclose` at 1e-5": not close,
        "Top 5 within 0.05": not banded,
    }


async def measure(name, seed, case, pool, settings, fault=None) -> list[Sample]:
    ran, samples = await run_case(case, pool, settings), []
    for cell in ran.cells:
        assert cell.ran, cell
        if not (fault and fault.kind == "sharding" and cell.ranks == 1):
            assert cell.trace, cell
            rules = usual_rules(load_trace(settings.report_dir / cell.trace), ran.prepared.golden)
            samples.append(Sample(name, seed, cell, {"This harness": cell.failed} | rules, fault))
        if (not fault and cell.failed) or (
            fault and samples and cell is samples[0].cell and cell.verdict != fault.verdict
        ):
            print(name, seed, cell.variant, cell.dtype, cell.ranks, cell.verdict, cell.reason, sep=" | ", flush=True)
    return samples


async def sound(name, seed, pool, settings):
    values = {"reference": {"architecture": SOUND[name], "seed": seed}, "variants": sound_variants(name)}
    return await measure(name, seed, make_case("sound", values | {"inputs": INPUTS.get(name, {})}), pool, settings)


async def faulty(fault, seed, pool, settings):
    with tempfile.TemporaryDirectory() as folder:
        case = await planted_case(fault, Path(folder), pool, settings, seed=seed, dtypes=DTYPES, stored=STORED)
        return await measure(fault.name, seed, case, pool, settings, fault)


def precision(cell: CellResult) -> str:
    rounded = cell.dtype == "float32" and set(cell.stored) - {"float32"}
    return "stored only" if rounded else cell.dtype


def margins(samples: list[Sample]) -> str:
    limits = {"float32": limit.EXACT, "stored only": limit.STORED_ONLY}
    rows = []
    for name in ("float32", "stored only", "float16", "bfloat16", "int8"):
        row = [name]
        for seed in SEEDS:
            cells = [x.cell for x in samples if not x.fault and x.seed == seed and precision(x.cell) == name]
            ratios = [probe.ratios for cell in cells for probe in cell.probes]
            row.append(" / ".join(f"{max(x.get(key, 0) for x in ratios):.2f}" for key in ("rms", "position", "slice")))
        row.insert(2, " / ".join(f"{value:g}" for value in vars(limits.get(name, limit.ROUNDED)).values()))
        rows.append(row)
    return table(["Precision", "Sound, setting half", "Multiples", "Sound, held-out half"], rows)


def by_task(samples: list[Sample]) -> str:
    rows = []
    for task in ("text generation", *dict.fromkeys(TASKS.values())):
        own = [x for x in samples if TASKS.get(x.fault.model if x.fault else x.name, "text generation") == task]
        sides = [x for x in own if x.fault and precision(x.cell) == "float32"], [x for x in own if not x.fault]
        rows.append([task, *(f"{sum(x.cell.failed for x in side)} of {len(side)}" for side in sides)])
    return table(["Task", "Faults caught in float32", "Sound cells that failed"], rows)


def by_stored_type(samples: list[Sample]) -> str:
    rows = []
    for dtype in STORED:
        own = [x for x in samples if x.cell.variant == f"stored {dtype}"]
        sides = [x for x in own if x.fault], [x for x in own if not x.fault]
        missed = "; ".join(dict.fromkeys(x.name for x in sides[0] if not x.cell.failed))
        rows.append([dtype, *(f"{sum(x.cell.failed for x in side)} of {len(side)}" for side in sides), missed])
    return table(["Stored as", "Faults caught", "Sound cells that failed", "Not caught"], rows)


def tables(samples: list[Sample]) -> tuple[str, str]:
    """The harness's own, and those beside the usual rules."""
    held_out = [sample for sample in samples if sample.seed == HELD_OUT]
    generating = [sample for sample in held_out if len(sample.flagged) > 1]

    def count(rule: str, dtype: str, *, planted: bool) -> str:
        own = [x for x in generating if precision(x.cell) == dtype and bool(x.fault) == planted]
        return f"{sum(x.flagged[rule] for x in own)} of {len(own)}"

    rules = list(samples[0].flagged)
    kinds = ("float32", "stored only", "float16", "bfloat16", "int8")
    caught = [[rule, *(count(rule, dtype, planted=True) for dtype in DTYPES)] for rule in rules]
    alarms = [[rule, *(count(rule, dtype, planted=False) for dtype in kinds)] for rule in rules]
    exact = [x for x in samples if x.fault and precision(x.cell) == "float32"]
    faintest = min(
        (x for x in exact if "drift" in x.cell.verdict and (x.cell.used or 0) > 1), key=lambda x: x.cell.used
    )
    sound_cells = [x for x in samples if not x.fault]
    graph = max(probe.ratios.get("rounded", 0) for x in sound_cells for probe in x.cell.probes)
    behind = max(probe.ratios.get("own logits", 0) for x in sound_cells for probe in x.cell.probes)
    parts = [
        hardware(),
        f"Over both halves, float32 caught {sum(x.cell.failed for x in exact)} of {len(exact)} planted faults "
        f"({len(FAULTS)} faults, on two seeds), and {sum(x.cell.failed for x in sound_cells)} of {len(sound_cells)} "
        f"sound cells failed. The faintest fault in float32, {faintest.name}, stood at "
        f"{faintest.cell.used:.1f} times its limit.",
        by_task(samples),
        "Folders with rounded weights, computed in float32, over both halves:",
        by_stored_type(samples),
        "The largest error of any sound cell, in multiples of the noise (RMS / worst position / worst slice):",
        margins(samples),
        f"Against the reference with the same rounded weights, the largest was {graph:.2f} times float32's noise.",
        f"No generated token of a sound cell was further behind its engine's best than {behind:.0%} of the limit.",
    ]
    for dtype in DTYPES[1:]:
        missed = [x.name for x in held_out if x.fault and x.cell.dtype == dtype and not x.cell.failed]
        parts.append(f"What a cell that computes in {dtype} did not see by itself: {'; '.join(missed)}.")
    beside = [
        "Faults caught in text generators, on the held-out half:",
        table(["Rule", *DTYPES], caught),
        "False alarms in text generators, on the held-out half:",
        table(["Rule", *kinds], alarms),
    ]
    return "\n\n".join(parts), "\n\n".join(beside)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Pool(2) as pool:
        settings = Settings(ranks=2, device="cpu", timeout=120, report_dir=Path(folder))
        jobs = [sound(name, seed, pool, settings) for seed in SEEDS for name in SOUND]
        jobs += [faulty(fault, seed, pool, settings) for seed in SEEDS for fault in FAULTS]
        samples = [sample for done in pool.wait(a_few_at_a_time(jobs, 2)) for sample in done]
    for page, text in zip(("figures.md", "other-checks.md"), tables(samples), strict=True):
        print(text)
        publish(page, "power", text)


if __name__ == "__main__":
    main()
