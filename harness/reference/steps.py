"""The steps that run on the reference. Each imports the module that does its work, which takes torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core.check import Check
from harness.core.failures import describe_error
from harness.core.inputs import Inputs
from harness.core.roundings import Rounding
from harness.core.shape import LAYER_COUNTS, Shape
from harness.core.step import Context, step
from harness.golden.golden import Entry, Golden, GoldenFiles, Provenance, save_golden
from harness.golden.parts import save_parts
from harness.reference.step_values import GOLDEN_FILE, PARTS_FILE, RoundedRun, Seeding
from harness.support.errors import HarnessError
from harness.support.files import read_json, write_json


@step
def describe(_: Context, config: dict[str, Any], path: str | None) -> Shape:
    """The sizes that planning needs. `path` is given for a model that brings its own code."""
    from harness.reference.describe import shape_of

    return shape_of(config, path)


@step
def find_unread_keys(_: Context, config: dict[str, Any]) -> list[str]:
    """The keys of a case's `architecture` that its model does not read."""
    from harness.reference.unread_keys import unread_keys_of

    return unread_keys_of(config)


@step
def resolve_configs(_: Context, configs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What transformers makes of each config. Where it refuses one, as for a model's own code, all stay as written."""
    from harness.reference.declared import resolved_config

    try:
        return list(map(resolved_config, configs))
    except HarnessError:
        return configs


@step
def check_quantizer(_: Context, quantization: dict[str, Any]) -> None:
    """Raises unless transformers has the packages that a quantized checkpoint needs."""
    from transformers.quantizers import AutoHfQuantizer

    if (method := quantization.get("quant_method", "bitsandbytes")) == "mxfp4":
        return  # it is dequantized while loading
    try:
        AutoHfQuantizer.from_config(quantization, pre_quantized=True).validate_environment(device_map=None)
    except Exception as error:
        raise HarnessError(
            f"The reference is quantized with {method}, which transformers cannot load here. Name the model that it "
            f"was made from, or fix this: {describe_error(error)}"
        ) from error


@step
def seed(context: Context, seeding: Seeding) -> None:
    """Writes a model with seeded weights into the folder `model`."""
    from harness.reference.seed import write_seeded

    write_seeded(context, seeding)


@step
def cut_reference(context: Context, source: Path, fingerprint: dict[str, str], layers: int) -> None:
    """Makes the folder `model`: links to the checkpoint's files, under a config with fewer layers."""
    write_json(context.output / "model/config.json", _with_layers(read_json(source / "config.json"), layers))
    for file in (file for file in source.iterdir() if file.name != "config.json"):
        (context.output / "model" / file.name).symlink_to(file)


def _with_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    counts = {key: config[key] for key in LAYER_COUNTS if isinstance(config.get(key), int)}
    cut: dict[str, Any] = {key: _with_layers(value, layers) for key, value in config.items() if isinstance(value, dict)}
    for key, value in config.items():
        if isinstance(value, list) and "layer" in key and len(value) in counts.values():
            cut[key] = value[:layers]
    return config | cut | {key: min(count, layers) for key, count in counts.items()}


@dataclass(frozen=True, kw_only=True)
class RecordingPlan:
    inputs: Inputs
    provenance: Provenance  # the worker adds its versions and its device
    checks: Sequence[Check]  # whose parts are recorded
    every_noise: bool = False  # or only float32's
    runs_model: bool = True  # otherwise the golden has only what the reference's files say


@step
def record_golden(context: Context, plan: RecordingPlan, stored: GoldenFiles | None = None) -> None:
    """Writes a golden. Where it stands in for a `stored` one, it keeps that one's output on the same tokens."""
    from harness.reference.recorder import Recorder, empty_golden

    recorder = Recorder(context, plan.inputs, empty_golden(plan.inputs, plan.provenance))
    if plan.runs_model:
        recorder.record_all(plan.checks, every_noise=plan.every_noise)
    else:
        recorder.record_files(plan.checks)
    golden = _with_output_of(stored.load(), recorder.golden) if stored else recorder.golden
    save_golden(golden, context.output / GOLDEN_FILE)


def _with_output_of(stored: Golden, fresh: Golden) -> Golden:
    """A library that has changed the reference since must not vouch for itself."""

    def kept(entry: Entry) -> Entry:
        old = stored[entry.name] if entry.name in stored.rows else entry
        is_same = (old.prompt, old.target, stored.facts.width) == (entry.prompt, entry.target, fresh.facts.width)
        return replace(entry, ids=old.ids, sketch=old.sketch, inside=old.inside) if is_same else entry

    return replace(fresh, entries=list(map(kept, fresh.entries)))


@step
def record_part(context: Context, files: GoldenFiles, inputs: Inputs, check: Check) -> None:
    """Writes the part of one check that a golden lacks."""
    from harness.reference.recorder import Recorder

    assert check.part
    recorder = Recorder(context, inputs, files.load())
    recorder.record_parts([check])
    save_parts({check.part.name: recorder.golden.parts[check.part.name]}, context.output / PARTS_FILE)


@step
def run_rounded(context: Context, files: GoldenFiles, rounding: Rounding, *, searches: bool) -> RoundedRun:
    """Runs the reference with a rounding that its golden does not have, and writes the routes that it then takes."""
    from harness.reference.rounded import run_with

    return run_with(context, files.load(), rounding, searches=searches)
