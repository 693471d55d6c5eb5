"""A small chat model with SmolLM2's tokenizer and template, and its GGUF files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.report.model import load_report
from tests.models import SMOLLM2
from tests.servers import running

WORDS = (
    "the of and to in is that it was for on are as with his they at be this from have or by one had not but what all "
    "were when we there can an your which their said if do will each about how up out them then she many some so these"
)


def needs(*names, variable="HARNESS_TEST_EXTRAS"):
    lacking = [name for name in names if not running.is_installed(name)]
    assert not (lacking and os.environ.get(variable)), lacking
    return pytest.mark.skipif(bool(lacking), reason=f"it takes {lacking}: make test-servers")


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


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory, isolated):
    return write_chat_model(tmp_path_factory.mktemp("served") / "chat")


@pytest.fixture(scope="session")
def ggufs(chat_model):
    files = {kind: chat_model.parent / f"{kind}.gguf" for kind in ("F32", "Q8_0", "Q4_0")}
    convert = [sys.executable, running.LLAMA_CPP / "convert_hf_to_gguf.py", chat_model, "--outtype", "f32"]
    subprocess.run([*convert, "--outfile", files["F32"]], check=True, capture_output=True)
    for kind in ("Q8_0", "Q4_0"):
        line = [running.LLAMA_CPP / "llama-quantize", files["F32"], files[kind], kind]
        subprocess.run(line, check=True, capture_output=True)
    return files


@pytest.fixture(scope="session")
def sound(ggufs):
    with running.llama_server(ggufs["F32"]) as url:
        yield url


@pytest.fixture
def check(call, chat_model, tmp_path):
    """Gives the finished command, with its one cell."""

    def check_server(url, *flags):
        done = call("check", chat_model, url, *flags)
        done.cell = load_report(tmp_path / "reports/latest").cells[0] if done.returncode != 2 else None
        done.faults = {x.probe: x.reason for x in done.cell.probes if x.verdict.is_fault} if done.cell else {}
        return done

    return check_server
