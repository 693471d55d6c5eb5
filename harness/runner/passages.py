"""A case's own text: the reference's run over it, which is kept, and what a cell has measured on it."""

from functools import partial
from pathlib import Path

from harness.compare.quality import Quality, quality_of
from harness.runner.environments import base_environment
from harness.runner.prepare import Prepared
from harness.runner.rounded import on_the_reference
from harness.support import cache
from harness.support.errors import HarnessError
from harness.trace import store
from harness.wire.jobs import RecordPassages


async def passages_file(prepared: Prepared) -> Path:
    """Raises `NotMeasured`."""
    case, golden, environment = prepared.reference.case, await prepared.recorded(), base_environment()
    if golden.facts.task != "decoder":
        raise HarnessError(
            f"{case.name}: only a decoder continues a text. Give your own inputs as prompts or audio instead."
        )
    path = cache.result("passages", prepared.golden_digest, case.text, environment.identity)
    job = partial(RecordPassages, text=case.text)
    await on_the_reference(prepared, job, "reading the text", environment, path, "passages.safetensors")
    return path


def quality_on_text(folder: Path) -> Quality | str:
    """From a cell's worker's folder. Otherwise, why it could not be measured."""
    why_not, arrays = store.load(folder / "text.safetensors", version=1)
    return why_not or quality_of(list(arrays["measured"]), on_text=True)
