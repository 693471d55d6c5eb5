"""Times `harness check --static` on half a billion seeded parameters in Q4_K_M, with an empty cache.

python -m benchmarks.static      writes its line into docs/figures.md
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import hardware, publish
from harness.case.options import Settings
from harness.cluster.pool import Pool
from tests.helpers import artifact_of
from tests.planted.checkpoints import with_a_real_tokenizer

LLAMA = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 1280, "intermediate_size": 3584}
LLAMA |= {"num_hidden_layers": 24, "num_attention_heads": 20, "num_key_value_heads": 4, "tie_word_embeddings": True}
GGUF = {"backend": "llama.cpp", "convert": {"quantization": "Q4_K_M"}}


def main(folder: Path) -> None:
    os.environ["HARNESS_CACHE"] = str(folder / "making")
    with Pool() as pool:
        seeded, _ = pool.wait(artifact_of({"architecture": LLAMA}, {"backend": "transformers"}, pool, Settings()))
        model = with_a_real_tokenizer(seeded, folder / "model")
        _, file = pool.wait(artifact_of({"model": str(model)}, GGUF, pool, Settings()))
    os.environ["HARNESS_CACHE"] = str(folder / "checking")
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "harness", "check", model, file, "--static"], cwd=folder, check=True)
    print(text := f"{hardware()}\n\nIt takes {time.perf_counter() - started:.0f} s. The aim is 30 s.")
    publish("figures.md", "static", text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
