"""`harness init`."""

import json
import os
import shlex
from pathlib import Path

from harness import registry
from harness.case.options import CheckOptions, Settings
from harness.cluster.pool import Pool
from harness.report.terminal import say
from harness.runner.check import case_for_check
from harness.sources.reference import Reference
from harness.support.errors import HarnessError
from harness.support.files import write_atomically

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


def init(model: str) -> None:
    settings = Settings()
    with Pool() as pool:
        case = case_for_check(CheckOptions(reference=model), pool, settings)
        if (path := _FOLDER / f"{case.name}.toml").exists():
            raise HarnessError(f"{path} exists already. Rename it, or delete it.")
        reference = Reference(case, pool, settings, miniature=False)
        pool.wait(reference.locate())
        shape = pool.wait(reference.shape())
    values = {"model": os.path.relpath(model, _FOLDER) if case.local else model, "revision": reference.revision}
    text = _CASE.format(
        reference="\n".join(
            f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value
        ),
        inputs='audio = ["clip.wav"]' if shape.task == "speech" else 'prompts = ["A prompt from production"]',
        variants="\n\n".join(filter(None, (engine.first_variant(shape) for engine in registry.engines().values()))),
    )
    write_atomically(path, text)
    say(f"Wrote {path}. Its first run records the golden; commit both.")
    say(f"  {shlex.join(['harness', 'run', case.name])} --ranks 2")
