"""Seeded models at the shapes that people ship, and their files as each engine's own tools write them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from harness.case.options import Settings
from harness.cluster.pool import Pool
from tests.helpers import artifact_of
from tests.models import SMOLLM2

_LLAMA = {"model_type": "llama", "max_position_embeddings": 8192, "rope_theta": 500000.0, "rms_norm_eps": 1e-5}


def llama(vocabulary: int, width: int, ffn: int, layers: int, heads: int, kv_heads: int, *, tied: bool) -> dict:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": ffn, "num_hidden_layers": layers}
    return _LLAMA | sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}


# By billions of parameters. The last three have the shapes of Llama 3.2 3B, and Llama 3 8B and 70B.
LLAMAS = {
    "0.5": llama(49152, 1280, 3584, 24, 20, 4, tied=True),
    "3": llama(128256, 3072, 8192, 28, 24, 8, tied=True),
    "8": llama(128256, 4096, 14336, 32, 32, 8, tied=False),
    "70": llama(128256, 8192, 28672, 80, 64, 8, tied=False),
}


def tool(name: str) -> str:
    return str(Path(os.environ["HARNESS_LLAMA_CPP"], "bin", name))


def seeded(architecture: dict, folder: Path) -> Path:
    """With SmolLM2's tokenizer, filled up to the vocabulary's size, so that the real converters take it."""
    if folder.exists():
        return folder
    with Pool() as pool:
        reference = {"architecture": architecture, "recipe": 2}
        made, _ = pool.wait(artifact_of(reference, {"backend": "transformers"}, pool, Settings()))
    shutil.move(made, folder)
    names = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    published = Path(snapshot_download(**SMOLLM2, allow_patterns=names))
    for name in names:
        shutil.copyfile(published / name, folder / name)
    tokenizer, config = (json.loads((folder / name).read_text()) for name in ("tokenizer.json", "config.json"))
    known = tokenizer["model"]["vocab"]
    known |= {f"word{token}": token for token in range(len(known), architecture["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}))
    return folder


def converting(model: Path, file: Path) -> list[str]:
    return [sys.executable, tool("convert_hf_to_gguf.py"), str(model), "--outfile", str(file), "--outtype", "bf16"]


def quantize(whole: Path, file: Path) -> None:
    subprocess.run([tool("llama-quantize"), whole, file, "Q4_K_M"], check=True, capture_output=True)
