"""A server's adapters: each is checked against its own reference, and none may change another's answers."""

import json

import pytest

from harness.instances.server.connecting import connect
from harness.instances.server.connection import Connection
from harness.registry import DIALECTS
from tests.helpers import made_once, probes
from tests.servers import running
from tests.servers.proxy import proxy

pytestmark = pytest.mark.needs("llama-server")

# Each is saved for peft, and in llama.cpp's format. Its values' matrices need no reordering.
WRITE_ADAPTERS = """
import sys, gguf, peft, torch, transformers
for seed, name in enumerate(("law", "poems")):
    torch.manual_seed(seed)
    base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    model.save_pretrained(f"{sys.argv[2]}/{name}")
    writer = gguf.GGUFWriter(f"{sys.argv[2]}/{name}.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for key, tensor in peft.get_peft_model_state_dict(model).items():
        layer, half = key.split("layers.")[1].split(".")[0], key.split("lora_")[1][0].lower()
        writer.add_tensor(f"blk.{layer}.attn_v.weight.lora_{half}", tensor.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
"""


@pytest.fixture(scope="module")
def adapters(chat_model, script):
    return made_once("served-adapters", lambda folder: script(WRITE_ADAPTERS, chat_model, folder))


@pytest.fixture(scope="module")
def served(ggufs, adapters):
    scaled = f"{adapters}/law.gguf:0,{adapters}/poems.gguf:0"
    with running.llama_server(ggufs["F32"], "--lora-scaled", scaled, "--cache-ram", 0) as url:
        yield url


def naming_the_adapters(exchange):
    if exchange.path == "/completion":
        exchange.body.setdefault("lora", [{"id": 0, "scale": 0}])
    return exchange.forward()


def test_each_adapter_is_checked_against_its_own_reference(check, served, adapters):
    right, wrong = (check(served, "--served-model", name, model=adapters / "law") for name in ("law", "poems"))
    assert (right.returncode, probes(right.cell)["adapters"]) == (0, "pass"), right.stdout
    assert 'the answers of "F32.gguf", "poems"' in " ".join(right.stdout.split())
    assert (wrong.returncode, "prompts" in wrong.faults) == (1, True), wrong.stdout


def test_a_request_that_names_no_adapter_gets_the_cache_of_one_that_did(check, served):
    """That is a fault of build 8646. It goes once each request names its adapters."""
    with proxy(served, naming_the_adapters) as url:
        right, wrong = check(url), check(served)
    assert (right.returncode, probes(right.cell)["adapters"]) == (0, "pass"), right.stdout
    assert ('after a request for "' in wrong.faults["adapters"], "`lora`" in wrong.stdout) == (True, True), wrong.stdout


def test_sglang_is_asked_for_an_adapter_in_the_ways_that_it_takes_one():
    """It answers with its base model to the name that it lists. The mock has the routes of its own source."""
    asked = []

    def sglang(exchange):
        asked.append((exchange.path, exchange.body))
        models = [{"id": "base", "owned_by": "sglang"}, {"id": "law", "owned_by": "sglang", "parent": "base"}]
        meta = {"finish_reason": {"type": "length"}, "completion_tokens": 1, "prompt_tokens": 4}
        answers = {"/v1/models": {"data": models}, "/generate": {"text": "a", "meta_info": meta}}
        return 200, json.dumps(answers.get(exchange.path, {"choices": [{"message": {"content": "a"}}]}))

    with proxy("", sglang) as url:
        dialect = connect(Connection(url, 5), "law", DIALECTS)
        dialect.chat([{"role": "user", "content": "Hi"}], 1)
        dialect.relatives()["base"].complete("Hi", 1)
    (_, first), (_, chat), (_, of_base) = asked[-3:]
    assert (first["lora_path"], chat["model"], "lora_path" in of_base) == ("law", "base:law", False)
