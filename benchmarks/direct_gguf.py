"""A comparison that shares no code with the harness: transformers and llama-cpp-python, on whole logits."""

from pathlib import Path

import llama_cpp
import numpy as np
import torch
import transformers

STEPS = 40  # past a miniature's window


def largest_error(reference: str, converted: str, length: int) -> float:
    """The largest difference in log-probability over the last steps of one sequence, in nats."""
    model = transformers.AutoModelForCausalLM.from_pretrained(reference, attn_implementation="eager")
    ids = np.random.default_rng(0).integers(8, model.config.vocab_size - 1, length + STEPS).tolist()
    with torch.no_grad():
        expected = model(torch.tensor([ids]), use_cache=False).logits[0, -STEPS:]
    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32, "flash_attn": False}
    file = str(Path(converted, "model.gguf"))
    engine = llama_cpp.Llama(
        file, n_ctx=len(ids), logits_all=True, n_threads=1, n_threads_batch=1, verbose=False, **exact
    )
    engine.eval(ids)
    actual = torch.tensor(engine.scores[len(ids) - STEPS : len(ids)])
    return float((actual.log_softmax(-1) - expected.log_softmax(-1)).abs().max())
