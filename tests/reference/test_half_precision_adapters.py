"""An adapter on a bfloat16 base. The reference is PEFT in float32, and people ship merges that are rounded."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from harness.case.case import load_case
from harness.golden.golden import load_golden, save_golden
from harness.report.model import load_report
from tests.helpers import artifact_of, made_once, probes, write_case
from tests.models import LLAMA
from tests.servers import running

pytestmark = pytest.mark.usefixtures("merging_with_torch_imported")

PROMPTS = {"prompts": ["▁5 ▁6 ▁7", "▁9 ▁10"], "max_new_tokens": 3, "long_cap": 128}
TARGETS = ("q_proj", "v_proj", "down_proj", "embed_tokens")  # PEFT rounds an embedding's update before it adds it
SAVE = """
import pathlib, shutil, sys, numpy, peft, torch, transformers
source, folder, spread, *targets = sys.argv[1:]
def load(path, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
def save(model, name):
    model.save_pretrained(f"{folder}/{name}")
    for file in pathlib.Path(source).glob("*token*"):
        shutil.copy(file, f"{folder}/{name}")
base = load(source, torch.bfloat16)
base.get_input_embeddings().weight.data[-1, 0] = 1e-7  # float16 has to round it
save(base, "base")
for seed, name in enumerate(("other adapter", "adapter")):
    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=targets)
    model = peft.get_peft_model(load(f"{folder}/base", torch.float32), config).eval()
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.data += float(spread) * torch.randn_like(parameter)
    model.save_pretrained(f"{folder}/{name}", save_embedding_layers=False)
numpy.save(f"{folder}/peft.npy", model(input_ids=torch.tensor([[5, 6, 7]])).logits[0, -1].detach())
for name, adapter, safe in ("merge", "adapter", False), ("safe", "adapter", True), ("other", "other adapter", False):
    model = peft.PeftModel.from_pretrained(load(f"{folder}/base", torch.bfloat16), f"{folder}/{adapter}")
    save(model.merge_and_unload(safe_merge=safe), name)
"""


@pytest.fixture
def saved(folders, script):
    return made_once("half-adapters", lambda folder: script(SAVE, folders(LLAMA)[0], folder, 0.01, *TARGETS))


@pytest.mark.slow
def test_the_reference_is_what_peft_computes_in_float32_and_an_earlier_golden_is_stale(call, saved, tmp_path):
    variants = {"x": {"backend": "transformers"}}
    case = write_case(tmp_path, "a", reference={"model": str(saved / "adapter")}, inputs=PROMPTS, variants=variants)
    assert call("record", case).returncode == 0
    golden, logits = load_golden(file := tmp_path / "goldens/a.safetensors"), np.load(saved / "peft.npy")
    expected = (logits - np.logaddexp.reduce(logits))[golden["prompt 1"].ids[0]]
    assert golden["prompt 1"].sketch.values[0, 1:33] == pytest.approx(expected, abs=1e-4)

    earlier = {part: golden.provenance.fingerprint[part] for part in ("config", "tokenizer", "weights", "inputs")}
    save_golden(replace(golden, provenance=replace(golden.provenance, fingerprint=earlier)), file)
    done = call("run", case)
    assert (done.returncode, "is stale: the precision of the adapter's merge changed" in done.stderr) == (2, True)


def shipped(backend, merge, quantization, *dtypes):
    marks = [pytest.mark.needs(backend)] if backend == "llama.cpp" else []
    return pytest.param(backend, merge, quantization, list(dtypes), marks=marks, id=f"{backend}-{merge}-{quantization}")


@pytest.fixture
def cells_of(run, pool, settings, request, script):
    def check(backend, merge, quantization, dtypes):
        if backend == "llama.cpp":  # it takes no made-up tokenizer from a user's file
            source = request.getfixturevalue("chat_model")
            saved = made_once("chat-adapters", lambda folder: script(SAVE, source, folder, 0.01, *TARGETS))
        else:
            saved = request.getfixturevalue("saved")
        path, variant = saved / merge, {"backend": backend, "dtypes": dtypes}
        if backend != "transformers":
            converting = variant | {"convert": {"quantization": quantization} if quantization else {}}
            path = pool.wait(artifact_of({"model": str(path)}, converting, pool, settings))[1]
        return run({"model": str(saved / "adapter")}, {"x": variant | {"path": str(path)}}, inputs=PROMPTS).cells

    return check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "merge", "quantization", "dtypes"),
    [
        shipped("transformers", "merge", None, "float32"),
        shipped("ctranslate2", "merge", "float32", "float32"),
        shipped("ctranslate2", "safe", "int8", "float32", "int8"),
        shipped("llama.cpp", "safe", "Q8_0", "float32"),
        shipped("onnxruntime", "merge", "int8", "int8"),
    ],
)
def test_a_rounded_merge_passes_and_the_base_or_another_adapter_fails(cells_of, backend, merge, quantization, dtypes):
    cells = cells_of(backend, merge, quantization, dtypes)
    assert [cell.verdict for cell in cells] == ["pass"] * len(dtypes), [cell.reason for cell in cells]
    (wrong,) = cells_of(backend, "base" if merge == "merge" else "other", quantization, dtypes[:1])
    assert probes(wrong)["weights"] == "drift", wrong.reason


@pytest.mark.slow
def test_a_golden_alone_holds_each_rounded_merge_to_float32s_limit(run, saved, folders, tmp_path, monkeypatch):
    adapter, variants = shutil.copytree(saved / "adapter", tmp_path / "adapter"), {}
    for merge, stored in (("merge", "float32"), ("merge", "int8"), ("safe", "float16"), ("safe", "int8")):
        path = str(folders({"model": str(saved / merge)}, stored)[1])
        variants[f"{merge} {stored}"] = {"backend": "ctranslate2", "path": path}
    variants["off"] = variants["safe int8"] | {"backend": "tests.planted.engines:WrongWhenAlone"}
    variants["off"]["load"] = {"engine": "ctranslate2"}
    case = write_case(tmp_path, "a", reference={"model": "../adapter"}, inputs=PROMPTS, variants=variants)
    run(load_case(case), dtypes=("float32",))
    shutil.rmtree(adapter)
    monkeypatch.setattr("harness.support.cache.own_version", lambda: "one that has cached nothing")
    cells = run(load_case(case), frozen=True).cells
    assert [(x.verdict, x.hides_below < 1e-3) for x in cells] == [("pass", True)] * 4 + [("drift", True)]


def write_lora_gguf(adapter, file):
    """It has no q_proj or k_proj, whose rows llama.cpp permutes."""
    import gguf
    from safetensors.numpy import load_file

    writer = gguf.GGUFWriter(file, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for key, values in load_file(adapter / "adapter_model.safetensors").items():
        module, _, side = key.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        writer.add_tensor(f"{names.get_name(module)}.weight.{side.lower()}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.mark.needs("llama-server")
@pytest.mark.thorough
def test_llama_server_passes_with_the_adapter_or_its_merge_and_fails_without(call, chat_model, script, tmp_path):
    script(SAVE, chat_model, saved := tmp_path / "saved", 0.03, "v_proj", "o_proj", "up_proj", "down_proj")
    for name in ("base", "merge", "safe"):
        script(running.CONVERT, saved / name, "--outtype", "f32", "--outfile", saved / f"{name}.gguf")
    lora = write_lora_gguf(saved / "adapter", saved / "adapter.gguf")

    def verdict(model, *flags):
        with running.llama_server(saved / f"{model}.gguf", *flags) as url:
            write_case(tmp_path, "a", reference={"model": "../adapter"}, inputs=inputs, variants={"x": {"url": url}})
            call("run", "a")
        return load_report(tmp_path / "reports/latest").cells[0].verdict

    shutil.copytree(saved / "adapter", tmp_path / "adapter")
    inputs = {"max_new_tokens": 6, "long_cap": 128}
    assert verdict("base", "--lora", lora) == "pass"
    shutil.rmtree(tmp_path / "adapter")  # the golden is enough
    assert [verdict(model) for model in ("merge", "safe", "base")] == ["pass", "pass", "drift"]
