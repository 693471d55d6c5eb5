"""A small chat model with SmolLM2's tokenizer and template."""

import shutil
from pathlib import Path

from tests.models import SMOLLM2

WORDS = (
    "the of and to in is that it was for on are as with his they at be this from have or by one had not but what all "
    "were when we there can an your which their said if do will each about how up out them then she many some so these"
)

WRITE_CHAT_MODEL = f"""
import pathlib, sys, {__name__}
{__name__}.write_chat_model(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
"""


def write_chat_model(folder, seed=0):
    """It says a few common words, so it repeats some. It ends after the answer that a golden has it finish."""
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    for file in Path(snapshot_download(**SMOLLM2, local_files_only=True, allow_patterns="token*.json")).glob("*token*"):
        folder.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / file.name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 8192}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens, initializer_range=0.15))
    said = [("system", "Answer briefly."), ("user", "What is the capital of France?")]
    start = tokenizer.apply_chat_template([{"role": x, "content": y} for x, y in said], add_generation_prompt=True)
    finished = [*start.input_ids, *tokenizer.encode("The capital of France is Paris.")]
    with torch.no_grad():
        head = model.lm_head.weight
        head *= 0.1
        head[tokenizer.encode(f" {WORDS}")] *= 50
        state = model.model(torch.tensor([finished])).last_hidden_state[0, -1]
        head[2] = 25 * state / state.dot(state)
    model.save_pretrained(folder)
    return folder
