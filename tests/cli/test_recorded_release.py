"""The manual's recipe: fine-tune, convert, check once, and guard the file and its server where no reference is."""

import shutil
import subprocess

import pytest
from huggingface_hub import snapshot_download

from harness.engines.onnxruntime.artifact import Export
from harness.report.model import load_report
from harness.tokenizer.rules import has_more_than, shares_a_vocabulary
from tests.helpers import artifact_of, probes, write_case
from tests.models import LLAMA, MIXTURE, SMOLLM2
from tests.planted.artifacts import edited_gguf
from tests.planted.checkpoints import edited_checkpoint, with_a_real_tokenizer, with_adapter
from tests.programs import thorough
from tests.servers import running
from tests.servers.proxy import proxy

# Two releases of one LoRA, each with an added token and a template of its own, and each merged as users do.
FINE_TUNE = """
import copy, sys, peft, torch, transformers
base, folder = sys.argv[1:]
torch.manual_seed(0)
torch.set_grad_enabled(True)
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
tokenizer.add_special_tokens({"additional_special_tokens": ["<|ticket|>"]}, replace_extra_special_tokens=False)
tokenizer.chat_template = tokenizer.chat_template.replace("named SmolLM, trained by Hugging Face", "for our help desk")
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
model.resize_token_embeddings(len(tokenizer))
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-3)
ids = tokenizer("<|ticket|> My parcel is late. We are sorry, and have sent it again.", return_tensors="pt").input_ids
for release in ("before", "release"):
    for _ in range(3):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    merged = copy.deepcopy(model).merge_and_unload()
    for each in (merged, tokenizer):
        each.save_pretrained(f"{folder}/{release}")
"""
SHORT = (
    '[inputs]\nprompts = ["<|ticket|> Where is my parcel?", "It costs 1234  5"]\nmax_new_tokens = 8\nlong_cap = 128\n'
)


def hiding_its_file(exchange):
    status, text = exchange.forward()
    return status, text.replace('"model_path"', '"hidden"')


@pytest.mark.needs("llama-server")
@pytest.mark.parametrize("size", ["small", thorough("SmolLM2")])
def test_a_fine_tune_is_checked_once_and_guarded_without_its_reference(command, script, chat_model, size, tmp_path):
    files = ["config.json", "model.safetensors"]
    base = chat_model if size == "small" else snapshot_download(**SMOLLM2, local_files_only=True, allow_patterns=files)
    script(FINE_TUNE, base, tmp_path)
    for name in ("before", "release"):
        script(running.CONVERT, tmp_path / name, "--outtype", "f16", "--outfile", whole := tmp_path / "f16.gguf")
        line = [running.LLAMA_CPP / "llama-quantize", whole, tmp_path / f"{name}.gguf", "Q4_K_M"]
        subprocess.run(line, check=True, capture_output=True)
    shutil.copy(tmp_path / "release.gguf", model := tmp_path / "model.gguf")
    case, first_url = tmp_path / "cases/release.toml", "http://127.0.0.1:1"

    # The file has its base's rules, which the saved tokenizer has lost. Changing the file would damage it.
    doubted = command("check", "release", model.name, "--static").stdout
    assert 0 < doubted.index("add --tokenizer with") < doubted.index("harness fix"), doubted
    wrong = edited_gguf(model, tmp_path / "wrong.gguf", metadata={"tokenizer.ggml.pre": "gpt-2"})
    blamed = command("check", "release", wrong.name, "--static", "--tokenizer", base).stdout
    assert ("harness fix" in blamed, "add --tokenizer" in blamed) == (True, False), blamed

    assert command("init", "release", first_url, "--weights", model.name, "--tokenizer", base).returncode == 0
    case.write_text(
        case.read_text().replace("# [inputs]\n", SHORT).replace("\nurl =", f"\nskip = {running.SLOWEST}\nurl =")
    )
    recorded = command("record", "release")
    assert "file: model.gguf passes, and is recorded" in recorded.stdout, recorded.stdout + recorded.stderr

    shutil.rmtree(tmp_path / "release")
    written, elsewhere = case.read_text(), {"HARNESS_CACHE": str(tmp_path / "second cache")}

    def guarded(variant, url=first_url):
        case.write_text(written.replace(first_url, url))
        done = command("run", "release", "--frozen", "--variants", variant, env=elsewhere)
        return done.returncode, " ".join(done.stdout.split()), load_report(tmp_path / "reports/latest").cells

    status, said, (exact, _) = guarded("file")
    assert (status, exact.hides_below < 1e-3, probes(exact)["tokenizer"]) == (0, True, "pass"), said
    with running.llama_server(model) as url, proxy(url, hiding_its_file) as remote:
        status, said, _ = guarded("server", remote)
        assert status == 0, said
        written, whole_case = written.rpartition("path =")[0], written  # a URL alone
        status, said, _ = guarded("server", remote)
    # By its numbers alone, it could be the release before.
    assert (status, "It gives what the recorded model.gguf gives" in said, "served-weights" in said) == (3, True, True)
    written = whole_case

    shutil.copy(tmp_path / "before.gguf", model)
    results = [guarded("file")]
    shutil.copy(tmp_path / "release.gguf", model)
    with running.llama_server(tmp_path / "before.gguf") as url:
        results.append(guarded("server", url))
    assert [(x, "this is not the file that was recorded" in said) for x, said, _ in results] == [(3, True)] * 2

    edited_gguf(tmp_path / "before.gguf", model, metadata={"llama.rope.freq_base": 123.0})
    status, said, _ = guarded("file")
    assert (status, "Use the recorded file" in said, "harness fix" in said) == (1, True, False), said


@pytest.mark.parametrize(
    "variant",
    [
        {"backend": "onnxruntime"},
        {"backend": "transformers"},
        pytest.param(
            {"backend": "llama.cpp", "convert": {"quantization": "Q4_0"}}, marks=pytest.mark.needs("llama.cpp")
        ),
    ],
    ids=lambda variant: variant["backend"],
)
@pytest.mark.slow
def test_only_what_passes_is_recorded_on_each_engine(call, pool, settings, tmp_path, monkeypatch, variant):
    architecture = MIXTURE | {"vocab_size": 49152} if variant["backend"] == "llama.cpp" else LLAMA
    seeded, _ = pool.wait(artifact_of({"architecture": architecture}, {"backend": "transformers"}, pool, settings))
    seeded = with_a_real_tokenizer(seeded, tmp_path / "seeded") if variant["backend"] == "llama.cpp" else seeded
    model = edited_checkpoint(seeded, tmp_path / "model")
    tuned = edited_checkpoint(
        seeded, tmp_path / "tuned", weights=with_adapter(0.02, ("q_proj.weight", "v_proj.weight"))
    )
    variants = {}
    for name, source in {"sound": model, "other": tuned}.items():
        made = pool.wait(artifact_of({"model": str(source)}, variant, pool, settings))[1]
        variants[name] = {"backend": variant["backend"], "path": str(shutil.copytree(made, tmp_path / name))}
    variants["later"] = {"backend": variant["backend"], "path": "../not-made-yet"}
    inputs = {"prompts": ["▁5 ▁6 ▁7", "▁9 ▁10"], "max_new_tokens": 4}
    write_case(tmp_path, "x", reference={"model": "../model"}, inputs=inputs, variants=variants)
    said = " ".join(call("record", "x").stdout.split())
    assert ("sound: sound passes" in said, "other: not recorded" in said, "later: not recorded" in said) == (
        True,
    ) * 3, said

    shutil.rmtree(model)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "second cache"))
    sound, other = (call("run", "x", "--frozen", "--variants", name) for name in ("sound", "other"))
    assert (sound.returncode, other.returncode != 0) == (0, True), sound.stdout + other.stdout


def test_the_digest_of_an_export_has_its_side_files(pool, settings, tmp_path):
    made = pool.wait(artifact_of({"architecture": LLAMA}, {"backend": "onnxruntime"}, pool, settings))[1]
    (pooling := shutil.copytree(made, tmp_path / "export") / "1_Pooling").mkdir()
    shutil.copy(made / "model.onnx", other := tmp_path / "export/model_fp16.onnx")
    files = Export(tmp_path / "export").examined_files()
    assert (pooling in files, other in files) == (True, False)


@pytest.mark.parametrize("change", ["a renamed token", "a BOS token", "nothing"])
def test_what_a_fine_tune_keeps_of_its_own_tokenizer(chat_model, tmp_path, change):
    from tokenizers import Tokenizer, processors

    file = shutil.copytree(chat_model, tmp_path / "own") / "tokenizer.json"
    if change == "a renamed token":
        file.write_text(file.read_text().replace("<jupyter_script>", "<tool_call>"))
    elif change == "a BOS token":
        tokenizer = Tokenizer.from_file(str(file))
        tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
        tokenizer.save(str(file))
    assert shares_a_vocabulary(file.parent, chat_model)
    assert has_more_than(file.parent, chat_model) == (change != "nothing")
