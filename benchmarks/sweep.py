"""Moves each option of each architecture off its default, and writes docs/sweep.md.

python -m benchmarks.sweep [MODEL_TYPE ...]             with names, it prints and does not publish
python -m benchmarks.sweep llama.cpp [MODEL_TYPE ...]   writes docs/sweep-llama-cpp.md
"""

import copy
import importlib.metadata
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers
from ctranslate2.converters.transformers import _MODEL_LOADERS

from benchmarks.common import a_few_at_a_time, publish, run_case, table
from benchmarks.direct import transformers_runs
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.engines.llama_cpp.builds import VARIABLE, find_build
from harness.explain.varied_options import NOT_WORTH_VARYING
from harness.reference import architecture, miniature
from harness.support.errors import HarnessError
from tests.helpers import make_case

# Sound miniatures stay under 1e-4 in the direct comparison.
CONFIRMED = 2e-4
# llama.cpp converts over a hundred architectures. These are common ones.
FOR_LLAMA_CPP = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]
# The direct comparison cannot switch off ggml's float16 GELU table, so an error must also stand out from the defaults'.
OVER_THE_DEFAULTS = 5
PARTS = ("text_config", "encoder", "decoder", "rope_parameters", "full_attention", "sliding_attention")
# Values for the options that are off by default.
WHEN_UNSET = {
    "sliding_window": miniature.WINDOW,
    "n_inner": 96,
    "final_logit_softcapping": 3.0,
    "attn_logit_softcapping": 3.0,
    "use_bidirectional_attention": True,
    "num_ln_in_parallel_attn": 2,
}


@dataclass
class Trial:
    model_type: str
    option: str  # empty for the defaults
    config: dict[str, Any]
    outcome: str = ""
    remark: str = ""
    folders: tuple[str, str] | None = None
    lengths: tuple[int, ...] = ()
    floor: float = 0  # the direct comparison's error with the defaults, where those are right


def model_types() -> list[str]:
    """Those that the converter takes, and that take text. A wrapper's text model stands for it."""
    names = {name: key for key, name in transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES.items()}
    found = []
    for model_type in sorted(names[name] for name in _MODEL_LOADERS if name in names):
        config = transformers.AutoConfig.for_model(model_type)
        try:
            task = architecture.task_of(config)
        except HarnessError:
            continue
        if task != "speech" and not hasattr(config, "text_config"):
            found.append(model_type)
    return found


def options(values: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in values.items():
        if key in PARTS and isinstance(value, dict):
            yield from options(value, (*path, key))
        elif NOT_WORTH_VARYING.search(key):
            continue
        elif key in WHEN_UNSET and (value is None or key == "sliding_window"):
            yield (*path, key), WHEN_UNSET[key]
        elif isinstance(value, bool):
            yield (*path, key), not value
        elif isinstance(value, float):
            yield (*path, key), float(f"{value * (100 if 'eps' in key else 0.5 if value <= 1 else 0.1):.3g}")
        elif isinstance(value, int):
            halved = re.search("heads?$|rotary|position|distance|n_ctx", key) and value % 2 == 0
            yield (*path, key), value // 2 if halved else max(value * 2, 1)


def without_windows(config: dict[str, Any]) -> dict[str, Any]:
    """A window that the probes cross is an option of its own, or its fault would hide all others."""
    return {k: without_windows(v) if k in PARTS else v for k, v in config.items() if k != "sliding_window"}


def trials(model_type: str) -> Iterator[Trial]:
    given = {"model_type": model_type}
    small = without_windows(miniature.shrink(given, architecture.read_config(given).to_dict()))
    full = architecture.read_config(small).to_dict()
    yield Trial(model_type, "", small)
    for path, value in options(full):
        config = copy.deepcopy(small)
        holder, source = config, full
        for key in path[:-1]:
            source = source[key]
            holder = holder.setdefault(key, copy.deepcopy(source) if key == "rope_parameters" else {})
        holder[path[-1]] = value
        if "layer_types" in holder and path[-1] == "num_hidden_layers":
            holder["layer_types"] = holder["layer_types"] * 2
        if path[-1] == "use_sliding_window":
            holder |= {"sliding_window": miniature.WINDOW, "max_window_layers": 1}
            holder.pop("layer_types", None)
        yield Trial(model_type, f"{'.'.join(path)} = {json.dumps(value)}", config)


async def try_one(trial: Trial, backend: str, pool: Pool) -> None:
    values = {
        "reference": {"architecture": trial.config},
        "inputs": {"max_new_tokens": 8},
        "variants": {"x": {"backend": backend}},
    }
    case = make_case("sweep", values)
    try:
        ran = await run_case(case, pool, Settings(device="cpu", timeout=60, report_dir=Path("reports/sweep")))
    except HarnessError as error:
        if transformers_runs(trial.config):
            raise
        trial.outcome, trial.remark = "no reference", str(error)
    else:
        (cell,) = ran.cells
        wrong = [probe for probe in cell.probes if probe.verdict in ("degenerate", "drift", "mismatch")]
        trial.outcome = "right" if cell.verdict == "pass" else "silent" if wrong else "refused"
        trial.remark = cell.reason
        if wrong or trial.outcome == "right":
            converted = (await ran.run.open(ran.prepared.plan[0].cell)).artifact
            trial.folders = str(await ran.prepared.reference.folder()), str(converted.path)
            trial.lengths = (8, *(len(entry.prompt) for entry in ran.prepared.golden.group("long")))
    print(trial.model_type, trial.option or "defaults", trial.outcome, trial.remark[:200], sep=" | ", flush=True)


def confirm(trial: Trial, direct: ModuleType) -> None:
    try:
        error = max(direct.largest_error(*trial.folders, length) for length in trial.lengths)
    except Exception as failure:
        trial.outcome, trial.remark = "unconfirmed", f"{type(failure).__name__}: {failure}"
    else:
        trial.outcome, trial.remark = (
            "silent" if not error < max(CONFIRMED, OVER_THE_DEFAULTS * trial.floor) else "unconfirmed",
            f"{error:.1e}",
        )
    print("direct:", trial.model_type, trial.option, trial.outcome, trial.remark, flush=True)


def page(everything: list[Trial], engine: str, version: str) -> str:
    def listed(model_type: str, outcome: str) -> str:
        own = [x for x in everything if (x.model_type, x.outcome) == (model_type, outcome)]
        names = [f"`{x.option}`" if x.option else "**the defaults**" for x in own]
        if outcome in ("silent", "unconfirmed"):
            names = [f"{name} ({x.remark[:60]})" for name, x in zip(names, own, strict=True)]
        return ", ".join(names)

    outcomes = {
        "silent": "Silently wrong",
        "unconfirmed": "Failed the harness, but not the direct comparison",
        "refused": "Refused, or raises",
        "right": "Right",
        "no reference": "transformers itself cannot run it",
    }
    counts = [[title, sum(x.outcome == key for x in everything)] for key, title in outcomes.items()]
    parts = [
        f"{engine} {version}, transformers {transformers.__version__}, float32, CPU.",
        table(["Outcome", "Configurations"], counts),
    ]
    for model_type in dict.fromkeys(x.model_type for x in everything):
        lines = [f"- {title}: {text}" for key, title in outcomes.items() if (text := listed(model_type, key))]
        parts.append(f"### {model_type}\n\n" + "\n".join(lines))
    return "\n\n".join(parts)


def main(names: list[str]) -> None:
    gguf = names[:1] == ["llama.cpp"]
    backend, names = (names[0], names[1:]) if gguf else ("ctranslate2", names)
    version = find_build(None, os.environ.get(VARIABLE)).version if gguf else importlib.metadata.version(backend)
    direct = importlib.import_module("benchmarks.direct_gguf" if gguf else "benchmarks.direct")
    by_type = [list(trials(model_type)) for model_type in names or (FOR_LLAMA_CPP if gguf else model_types())]
    with Pool(2) as pool:
        pool.wait(a_few_at_a_time([try_one(own[0], backend, pool) for own in by_type]))
        # Where the defaults are wrong already, no option's own effect can be told.
        done = [trial for own in by_type for trial in (own if own[0].outcome == "right" else own[:1])]
        pool.wait(a_few_at_a_time([try_one(trial, backend, pool) for trial in done if trial.option]))
    for defaults, *others in by_type:
        floor = direct.largest_error(*defaults.folders, 8) if gguf and defaults.outcome == "right" else 0
        for trial in (x for x in (defaults, *others) if x.outcome == "silent"):
            trial.floor = floor
            confirm(trial, direct)
    text = page(done, backend, version)
    if not names:
        publish("sweep-llama-cpp.md" if gguf else "sweep.md", "sweep", text)
    Path("reports").mkdir(exist_ok=True)
    Path("reports/sweep.md").write_text(text)


if __name__ == "__main__":
    main(sys.argv[1:])
