"""GGUF files on a real llama.cpp, made by its own converter and quantizer."""

import json
import subprocess
import sys

import numpy as np
import pytest

from harness import registry
from harness.engine import EngineOptions
from harness.engines.llama_cpp.builds import Build
from harness.golden import stream
from harness.runner.run import Run
from harness.support import cache
from harness.support.errors import HarnessError
from tests.helpers import artifact_of, make_case, probes, verdicts
from tests.models import GPT2, LLAMA, MIXTURE, T5
from tests.planted.artifacts import edited_gguf, planted_artifact
from tests.planted.catalogue import FAULTS, Fault
from tests.planted.checkpoints import edited_checkpoint, swap, with_a_real_tokenizer

pytestmark = pytest.mark.needs("llama.cpp")

# K types need rows of 256.
WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "attention_bias": False}
UP = "model.layers.1.mlp.up_proj.weight"


def gguf(quantization="Q4_K_M", dtypes=("float32", "int8"), **more):
    return {"backend": "llama.cpp", "dtypes": dtypes, "convert": {"quantization": quantization}, **more}


def served(path, dtypes=("float32",)):
    return {"backend": "llama.cpp", "dtypes": dtypes, "path": str(path)}


def reason(cell, probe):
    return " ".join(each.reason for each in cell.probes if each.subject == probe)


@pytest.fixture
def made(pool, settings):
    def make(model, quantization="Q4_K_M"):
        reference = {"architecture": model} if isinstance(model, dict) else {"model": str(model)}
        source, folder = pool.wait(artifact_of(reference, gguf(quantization), pool, settings))
        return source, folder / "model.gguf"

    return make


def test_sound_files_pass_all_three_links_in_every_kind_of_type_and_setting(run):
    variants = {kind: gguf(kind) for kind in ("Q4_K_M", "Q4_0", "IQ4_XS")} | {
        "F16": gguf("F16", ["float32", "float16"]),
        "cache": gguf("Q4_0", ["int8"], load={"cache_type_k": "q8_0", "cache_type_v": "q4_0", "flash_attention": True}),
        "plain": gguf("Q4_0", ["int8"], load={"flash_attention": False, "batch_size": 16, "threads": 2}),
    }
    cells = run(WIDE, variants).cells
    assert [(cell.variant, cell.reason) for cell in cells if cell.verdict != "pass"] == []
    assert {probes(cell)["weights"] for cell in cells} == {"pass"}
    assert {"Q4_K", "Q6_K"} <= set(cells[0].stored)
    assert cells[0].kl > 1e-3 > cells[0].hides_below


@pytest.mark.parametrize("model", [GPT2, WIDE | {"model_type": "gemma", "head_dim": 64}], ids=["gpt2", "gemma"])
def test_the_graph_link_is_exact_in_spite_of_the_gelu_table(run, model):
    (cell,) = run(model, {"x": gguf("Q8_0", ["float32"])}).cells
    assert (cell.verdict, cell.hides_below < 2e-4) == ("pass", True), cell.reason


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (WIDE | {"intermediate_size": 2304, "vocab_size": 515}, "Q4_K_M"),  # several tiles, and a part of one
        (LLAMA | {"intermediate_size": 100}, "BF16"),
        (MIXTURE | {"num_experts_per_tok": 4}, "Q4_0"),  # with every expert routed, no route can flip
    ],
    ids=["tiles", "odd width", "experts"],
)
def test_the_graph_link_computes_on_the_file_itself_at_float32s_limit(run, model, kind):
    (cell,) = run(model, {"x": gguf(kind, ["float32"])}).cells
    assert (cell.verdict, cell.hides_below < 3e-4, cell.used < 0.3) == ("pass", True, True), cell.reason


@pytest.mark.parametrize(
    ("option", "model"),
    [
        ("hidden_act", WIDE | {"hidden_act": "gelu"}),
        ("sliding_window", WIDE | {"model_type": "mistral", "sliding_window": 32}),
    ],
)
@pytest.mark.slow
def test_an_option_that_llama_cpp_ignores_fails_in_4_bits_and_is_named(explained, option, model):
    found = explained(make_case("x", {"reference": {"architecture": model}, "variants": {"x": gguf()}}), ranks=1)
    assert (found.cell.verdict, found.cell.link) == ("drift", "graph")
    assert f"llama.cpp ignores `{option}`" in found.causes[0].text
    if option == "hidden_act":
        assert subprocess.run([sys.executable, found.reproducer], capture_output=True).returncode == 1


def test_wrong_weights_are_named_and_never_vouch_for_themselves(run, made, tmp_path):
    def adapter(tensors):
        for name in (name for name in tensors if name.endswith(("q_proj.weight", "v_proj.weight"))):
            tensors[name] *= 1 + 0.01 * stream.normal(name, tensors[name].shape)

    edits = {
        f"{UP} has one wrong row, number 7": lambda tensors: tensors[UP][7].fill(0),
        f"{UP} is scaled by 1.0": lambda tensors: tensors.update({UP: tensors[UP] * 1.05}),
        "another checkpoint": adapter,
    }
    source, _ = made(WIDE)
    files = [made(edited_checkpoint(source, tmp_path / str(n), weights=x))[1] for n, x in enumerate(edits.values())]
    cells = run(WIDE, {str(number): served(file) for number, file in enumerate(files)}).cells
    for cell, words in zip(cells, edits, strict=True):
        assert (cell.verdict, cell.link, probes(cell)["batched"]) == ("drift", "weights", "skip")
        assert words in cell.reason


def test_damaged_tensors_fail(run, made, tmp_path):
    edits = {
        "nan": lambda tensors: tensors["blk.0.ffn_norm.weight"].fill(np.nan),
        "swapped": lambda tensors: swap(tensors, "blk.0.ffn_up.weight", "blk.0.ffn_gate.weight"),
        "bias": lambda tensors: tensors.pop("blk.1.attn_v.bias"),
    }
    _, file = made(LLAMA, "Q4_0")
    variants = {name: served(edited_gguf(file, tmp_path / f"{name}.gguf", tensors=x)) for name, x in edits.items()}
    nan, swapped, bias = run(LLAMA, variants).cells
    assert nan.failed and "not finite: 64 in blk.0.ffn_norm.weight" in nan.reason
    assert (swapped.verdict, swapped.link) == ("drift", "weights")
    assert "layers.0.mlp.gate_proj.weight and model.layers.0.mlp.up_proj.weight are swapped" in swapped.reason
    assert "model.layers.1.self_attn.v_proj.bias is missing" in bias.reason


@pytest.mark.slow
def test_the_files_own_tokenizer_end_token_and_template_are_audited(run, made, tmp_path):
    seeded, _ = made(LLAMA | {"vocab_size": 49152, "tie_word_embeddings": True}, "Q4_0")
    model = with_a_real_tokenizer(seeded, tmp_path / "chat")
    _, file = made(model, "Q4_0")
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    changes = {
        "the EOS token is": {"tokenizer.ggml.eos_token_id": 0},
        "the BOS token is": {"tokenizer.ggml.bos_token_id": 0},
        "tokenizer.ggml.pre, is llama-bpe": {"tokenizer.ggml.pre": "llama-bpe"},
        "chat template renders": {"tokenizer.chat_template": template.replace("assistant\n", "assistant \n")},
    }
    files = [file, *(edited_gguf(file, tmp_path / f"{n}.gguf", metadata=x) for n, x in enumerate(changes.values()))]
    files.insert(1, edited_gguf(file, tmp_path / "short.gguf", metadata={"llama.context_length": 256}))
    variants = {str(number): served(each) for number, each in enumerate(files)}
    sound, short, *wrong = run(
        {"model": str(model)}, variants, inputs={"prompts": ["Hello"], "max_new_tokens": 4}
    ).cells
    assert (sound.verdict, probes(sound)["tokenizer"]) == ("pass", "pass")
    assert ["context_length is 256" in str(cell.out_of_scope) for cell in (sound, short)] == [False, True]
    for cell, words in zip(wrong, changes, strict=True):
        assert (cell.verdict, cell.link) == ("mismatch", "conversion")
        assert words in reason(cell, "audit") + reason(cell, "tokenizer")


def test_a_split_file_is_read_from_any_part_and_a_missing_part_is_named(run, made, tmp_path):
    import gguf as library

    reader = library.GGUFReader(made(LLAMA, "Q4_0")[1])
    writer = library.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=12)
    for key, field in list(reader.fields.items())[4:]:
        writer.add_key_value(key, field.contents(), field.types[0], field.types[-1] if len(field.types) > 1 else None)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for step in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, step)()
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    assert set(verdicts(run(LLAMA, {"x": served(second, ["float32", "int8"])})).values()) == {"pass"}
    third.unlink()
    with pytest.raises(HarnessError, match=f"There is no file .*{third.name}"):
        run(LLAMA, {"x": served(first)})


def test_a_wrong_call_gets_one_line(run, made, tmp_path):
    _, file = made(LLAMA, "Q4_0")
    contents = {"cut short": file.read_bytes()[:-100], "not a GGUF": b"", "LFS pointer": b"version https://git-lfs"}
    contents["cut short or damaged"] = file.read_bytes()[:900]
    for words, content in contents.items():
        (bad := tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(HarnessError, match=words):
            registry.for_check(None, bad).open(bad, EngineOptions())
    for model, words in ((WIDE, "its width is 64"), (T5, "of the kind decoder")):
        with pytest.raises(HarnessError, match=words):
            run(model, {"x": served(file)})
    with pytest.raises(HarnessError, match="names no llama.cpp that can be called"):
        run(LLAMA, {"x": served(file) | {"build": str(tmp_path)}})
    with pytest.raises(HarnessError, match="Did you mean 'cache_type_k'"):
        run(LLAMA, {"x": served(file) | {"load": {"cache_typ_k": "q8_0"}}})
    assert run(LLAMA, {"x": served(file, ["float16"])}).exit_status == 3


def test_a_users_backend_that_serves_a_quantized_file_keeps_its_own_options(made, pool, settings, tmp_path):
    sound = Fault("none", "a backend that only hands on", "llama", "pass", backend="tests.planted.engines:Engine")
    variant = {"backend": "llama.cpp", "dtypes": ["float32", "int8"], "convert": {"quantization": "Q5_0"}}
    case = pool.wait(planted_artifact(sound, variant, tmp_path, pool, settings))
    cells = Run(pool, settings).run_cases([case]).cells
    assert [(cell.verdict, probes(cell)["weights"]) for cell in cells] == [("pass", "pass")] * 2


def test_an_ignored_end_token_shows_though_4_bits_change_the_text(pool, settings, tmp_path):
    (fault,) = [fault for fault in FAULTS if fault.name == "a given end token ignored"]
    case = pool.wait(planted_artifact(fault, gguf("Q4_0", ["float32"]), tmp_path, pool, settings, seed=2))
    (cell,) = Run(pool, settings).run_cases([case]).cells
    assert probes(cell)["stopping"] == "mismatch"


def test_weights_are_read_again_for_another_build_whose_quantizer_may_differ(run, made, monkeypatch):
    variants, asked, has = {"x": served(made(WIDE, "Q4_0")[1])}, [], cache.has
    run(WIDE, variants)
    monkeypatch.setattr(cache, "has", lambda path: asked.append((path.parent.name, path.exists())) or has(path))
    run(WIDE, variants)
    assert ("run_rounded", False) not in asked
    monkeypatch.setattr(Build, "stamp", "built again")
    assert (verdicts(run(WIDE, variants)), ("run_rounded", False) in asked) == ({"x-float32-1": "pass"}, True)
