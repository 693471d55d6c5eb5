"""A comparison that shares no computing with the harness: transformers and a plain llama.cpp program."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from harness.engines.llama_cpp.builds import VARIABLE, find_build

STEPS = 40  # past a miniature's window


def largest_error(reference: str, converted: str, length: int) -> float:
    """The largest difference in log-probability over the last steps of one sequence, in nats."""
    config = transformers.AutoConfig.from_pretrained(reference)
    auto = (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "vision_config")
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_pretrained(reference, attn_implementation="eager")
    ids = np.random.default_rng(0).integers(8, config.get_text_config().vocab_size - 1, length + STEPS).tolist()
    with torch.no_grad():
        expected = model(torch.tensor([ids]), use_cache=False).logits[0, -STEPS:]
    actual = torch.tensor(_logits(Path(converted, "model.gguf"), ids)[-STEPS:])
    return float((actual.log_softmax(-1) - expected.log_softmax(-1)).abs().max())


def _logits(file: Path, ids: list[int]) -> np.ndarray:
    build = find_build(None, os.environ.get(VARIABLE))
    flags = [*(f"-I{folder}" for folder in build.headers), f"-L{build.libraries}", f"-Wl,-rpath,{build.libraries}"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "direct")
        subprocess.run(["cc", Path(__file__).with_suffix(".c"), *flags, "-lllama", "-lggml", "-o", program], check=True)
        done = subprocess.run([program, file, *map(str, ids)], capture_output=True, check=True)
    return np.frombuffer(done.stdout, np.float32).reshape(len(ids), -1)
