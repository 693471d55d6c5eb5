"""`harness init`."""

import json
import os
import shlex
from pathlib import Path

from harness import api
from harness.errors import HarnessError
from harness.files import write_atomically
from harness.report.terminal import say
from harness.runner.pool import Pool
from harness.runner.reference import Reference
from harness.runner.settings import Settings

_FOLDER = Path("cases")
_CASE = """\
[reference]
{reference}

# Without inputs, built-in ones are used.
# [inputs]
# {inputs}

[variants.ct2]
backend = "ctranslate2"
tensor_parallel = true   # with --ranks N; rehearsed on the CPU where there are fewer GPUs
dtypes = ["float32", "int8"]
# path = "../my-conversion"   # check this folder, and not a fresh conversion

[variants.{name}]
backend = "transformers"
{sharding}dtypes = ["float32", "bfloat16"]
"""


def init(model: str) -> None:
    settings = Settings()
    with Pool() as pool:
        case = api.Check(reference=model).case(pool, settings)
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
        name="sharded" if shape.tp_plan else "whole",
        sharding="tensor_parallel = true\n" * bool(shape.tp_plan),
    )
    write_atomically(path, text)
    say(f"Wrote {path}. Its first run records the golden; commit both.")
    say(f"  {shlex.join(['harness', 'run', case.name])} --ranks 2")
