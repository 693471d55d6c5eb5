"""`harness init`."""

import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import registry
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.engine import EngineOptions
from harness.images.prompts import VISION
from harness.report.terminal import say
from harness.runner.check import case_for_check, variant_for_check
from harness.sources.reference import Reference
from harness.support.errors import HarnessError
from harness.support.files import read_json, write_atomically

_FOLDER = Path("cases")
_CASE = """\
# The model that every variant below is held to, run by transformers in float32.
[reference]
{reference}

# What the model is run on. Without this table, built-in inputs are used.
# [inputs]
# {inputs}

{variants}
"""


def init(asked: CheckOptions) -> None:
    settings = Settings()
    with Pool() as pool:
        case = case_for_check(asked, pool, settings)
        if (path := _FOLDER / f"{case.name}.toml").exists():
            raise HarnessError(f"{path} exists already. Rename it, or delete it.")
        reference = Reference(case, pool, settings, miniature=False)
        pool.wait(reference.locate())
        shape = pool.wait(reference.shape())
        own = dict(_variants(asked, pool, settings))
        folder = pool.wait(reference.small_files())
    takes_images = bool(folder and (config := folder / "config.json").exists() and read_json(config).get(VISION))
    given = case.reference
    model, tokenizer = (name and _from_the_case(name) for name in (given.model, given.tokenizer))
    values = {"model": model, "revision": reference.revision, "tokenizer": tokenizer}
    tables = [f"[variants.{name}]\n{_keys(variant)}" for name, variant in own.items()]
    text = _CASE.format(
        reference=_keys(values | {"trust_remote_code": given.trust_remote_code}),
        inputs='audio = ["clip.wav"]' if shape.task == "speech" else 'prompts = ["A prompt from production"]',
        variants="\n\n".join(tables or filter(None, (x.first_variant(shape) for x in registry.engines().values()))),
    )
    write_atomically(path, text)
    if own:
        then = (
            "Checking images takes the reference wherever the case runs"
            if takes_images
            else "It then runs without the reference"
        )
        say(f"Wrote {path}. Record its golden, and commit both. {then}.")
        say(f"  {shlex.join(['harness', 'record', case.name])}")
        say(f"  {shlex.join(['harness', 'run', case.name])} --frozen")
    else:
        say(f"Wrote {path}. Its first run records the golden; commit both.")
        say(f"  {shlex.join(['harness', 'run', case.name])} --ranks 2")


def _variants(asked: CheckOptions, pool: Pool, settings: Settings) -> Iterator[tuple[str, dict[str, Any]]]:
    """One for the file or folder that is named, and one for the server."""
    if file := asked.converted or asked.weights:
        variant = variant_for_check(CheckOptions(reference=asked.reference, converted=file), pool, settings)
        # Named in the case, a tower's file cannot go missing unnoticed.
        tower = registry.find(variant["backend"]).open(Path(variant["path"]), EngineOptions()).tower()
        mmproj = _from_the_case(str(tower.path)) if tower and Path(file).exists() else None
        yield "file", variant | {"path": _from_the_case(str(file)), "mmproj": mmproj}
    if asked.url:
        yield registry.SERVER, variant_for_check(asked, pool, settings) | {"path": file and _from_the_case(str(file))}


def _from_the_case(name: str) -> str:
    """A case's paths start from its own folder. A name on the hub stays as it is."""
    return os.path.relpath(name, _FOLDER) if Path(name).exists() else name


def _keys(values: dict[str, Any]) -> str:
    return "\n".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value)
