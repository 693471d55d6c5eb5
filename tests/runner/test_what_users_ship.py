"""Heads, pairs, embeddings, adapters, borrowed tokenizers and faster-whisper."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from harness import registry
from harness.backends import audio
from harness.core.worker import threads
from harness.engine import EngineOptions
from harness.golden.text import as_text
from harness.support.errors import HarnessError
from tests.helpers import made_once, probes
from tests.models import BERT, LLAMA, WHISPER
from tests.planted.checkpoints import edit_json, edited_checkpoint

CT2 = {"backend": "ctranslate2"}
PAIRS = [[f"▁{10 + query} ▁9", f"▁{40 + text} ▁{80 + text} ▁7"] for query in range(3) for text in range(4)]
SAVE = """
import json, shutil, sys, peft, torch, transformers
bert, llama, folder = sys.argv[1:]
torch.manual_seed(0)
for name, labels in (("classifier", 3), ("reranker", 1)):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, num_labels=labels)
    model.classifier.weight.data.normal_()
    model.save_pretrained(shutil.copytree(bert, f"{folder}/{name}"))
tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
model = transformers.AutoModelForSequenceClassification.from_pretrained(f"{folder}/classifier")
labels = [int(model(**tokenizer(f"▁{n} ▁{3 * n}", return_tensors="pt")).logits.argmax()) for n in range(10, 30)]
open(f"{folder}/labels.json", "w").write(json.dumps(labels))
config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=1)
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), config)
model.save_pretrained(f"{folder}/adapter")
model.merge_and_unload().save_pretrained(shutil.copytree(llama, f"{folder}/merged"))
"""


@pytest.fixture
def saved(folders, script):
    return made_once("shipped", lambda folder: script(SAVE, folders(BERT)[0], folders(LLAMA)[0], folder))


def test_the_references_head_is_applied_and_said_to_be(run, saved):
    prompts = [f"▁{n} ▁{3 * n}" for n in range(10, 30)]
    (cell,) = run({"model": str(saved / "classifier")}, {"x": CT2}, inputs={"prompts": prompts}).cells
    labels = [f"LABEL_{label}" for label in json.loads((saved / "labels.json").read_text())]
    assert (cell.verdict, [row.output for row in cell.outputs], len(set(labels)) > 1) == ("pass", labels, True)
    assert any("the reference's head was applied" in note and "0 of 20 labels" in note for note in cell.notes)


def test_a_reranker_takes_pairs_and_fails_without_their_token_types(run, saved, folders):
    reference = {"model": str(saved / "reranker")}
    model = saved / "reranker"
    pairing = [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}]
    template = {"type": "TemplateProcessing", "single": pairing[:1], "pair": pairing, "special_tokens": {}}
    edit_json(model / "tokenizer.json", lambda tokenizer: tokenizer.update(post_processor=template))
    dropping = {"backend": "tests.planted.engines:IgnoresTokenTypes", "path": str(folders(reference)[1])}
    variants = {"sound": CT2, "dropping": dropping | {"load": {"engine": "ctranslate2"}}}
    sound, wrong = run(reference, variants, inputs={"prompts": PAIRS}).cells
    assert (sound.verdict, vars(sound.effect)) == ("pass", {"what": "rankings", "changed": 0, "of": 3})
    assert (probes(wrong)["batched"], wrong.effect.changed > 0) == ("drift", True)
    with pytest.raises(HarnessError, match="Only encoders take pairs"):
        run(LLAMA, {"x": CT2}, inputs={"prompts": PAIRS})


def test_embeddings_are_pooled_as_sentence_transformers_pools_them(run, folders, tmp_path):
    model = edited_checkpoint(folders(BERT)[0], tmp_path / "model")
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    (model / "modules.json").write_text(json.dumps([{"path": x, "type": f"st.{y}"} for x, y in modules.items()]))
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true}')
    unmasked = {"backend": "tests.planted.engines:IgnoresThePaddingMask", "load": {"engine": "transformers"}}
    prompts = [" ".join(f"▁{10 + (7 * row + x) % 40}" for x in range(2 + row)) for row in range(16)]
    variants = {"x": CT2 | {"dtypes": ["float32", "int8"]}, "unmasked": unmasked}
    exact, int8, wrong = run({"model": str(model)}, variants, inputs={"prompts": prompts}).cells
    assert exact.worst_cosine > 1 - 1e-8 > int8.worst_cosine > wrong.worst_cosine
    assert exact.effect.changed == 0 < wrong.effect.changed


@pytest.mark.slow
def test_an_adapter_serves_as_a_reference_and_its_base_fails_against_it(run, saved, folders, tmp_path):
    paths = {"merged": folders({"model": str(saved / "merged")})[1], "base": folders(LLAMA)[1]}
    variants, inputs = {name: CT2 | {"path": str(path)} for name, path in paths.items()}, {"prompts": "▁5 ▁6"}
    merged, base = run({"model": str(saved / "adapter")}, variants, inputs=inputs).cells
    assert (merged.verdict, base.verdict, "q_proj" in base.reason + base.where) == ("pass", "drift", True)
    edit_json(
        shutil.copytree(saved / "adapter", tmp_path / "a") / "adapter_config.json",
        lambda x: x.update(target_modules=["k_proj"]),
    )
    with pytest.raises(HarnessError, match="does not fit its base"):
        run({"model": str(tmp_path / "a")}, variants, inputs=inputs)


def test_a_checkpoint_without_a_tokenizer_borrows_one(run, folders, tmp_path):
    source, _ = folders(LLAMA)
    bare = shutil.copytree(source, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(HarnessError, match="okenizer"):
        run({"model": str(bare)}, {"x": CT2}, inputs={"prompts": "▁5 ▁6"})
    assert run({"model": str(bare), "tokenizer": str(source)}, {"x": CT2}, inputs={"prompts": "▁5 ▁6"}).exit_status == 0


@pytest.mark.slow
def test_whisper_folders_that_faster_whisper_cannot_use_fail_by_name(run, folders, tmp_path):
    model = WHISPER | {"num_mel_bins": 128}
    edits = {
        "128 mels": lambda folder: (folder / "preprocessor_config.json").unlink(),
        "vocabulary of its own": lambda folder: (folder / "tokenizer.json").unlink(),
        "of layer 5": lambda folder: edit_json(folder / "config.json", lambda x: x.update(alignment_heads=[[5, 0]])),
    }
    for name, edit in edits.items():
        edit(shutil.copytree(folders(model)[1], tmp_path / name))
    sound, *wrong = run(model, {"sound": CT2} | {name: CT2 | {"path": str(tmp_path / name)} for name in edits}).cells
    assert sound.verdict == "pass"
    for cell in wrong:
        assert any(cell.variant in probe.reason for probe in cell.probes if probe.verdict == "mismatch")

    # The advice needs no file of the reference's: transformers 5 saves none of that name.
    advised = re.search(r"Write that file into the folder, with (\{.*\}) in it", wrong[0].reason)
    (tmp_path / "128 mels/preprocessor_config.json").write_text(advised[1])
    assert run(model, {"x": CT2 | {"path": str(tmp_path / "128 mels")}}).cells[0].verdict == "pass"


@pytest.mark.slow
def test_whisper_tiny_through_faster_whisper_on_a_folder_of_audio(run, folders, tmp_path):
    reference, clip = {"model": "openai/whisper-tiny"}, audio.clip(audio.BUILT_IN, {})
    (tmp_path / "audio").mkdir()
    soundfile.write(
        tmp_path / "audio/a.wav", np.concatenate([clip, np.zeros(30 * audio.RATE - len(clip), "i2"), clip]), audio.RATE
    )
    other_hop = shutil.copytree(folders(reference)[1], tmp_path / "hop")
    edit_json(other_hop / "preprocessor_config.json", lambda values: values.update(hop_length=200))
    (other_hop / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    lacking = registry.find("ctranslate2").open(other_hop, EngineOptions()).contents()
    assert (lacking.defects, "openai/whisper-tiny, which fits" in lacking.notes[0]) == ([], True)
    (tmp_path / "tokenizer.json").rename(other_hop / "tokenizer.json")

    inputs = {"audio": str(tmp_path / "audio"), "max_new_tokens": 12}
    sound, wrong = run(reference, {"sound": CT2, "hop": CT2 | {"path": str(other_hop)}}, inputs=inputs).cells
    assert (sound.verdict, probes(sound)["end-to-end"]) == ("pass", "pass")
    assert sound.outputs[0].reference_output.split()[1] in sound.outputs[-1].output
    assert (wrong.verdict, "other features" in wrong.reason) == ("mismatch", True)


def test_pieces_become_text():
    assert as_text(["ĠI", "Ġ", "é", "Ľ", "ª", "Ċ", "<|end|>"], byte_level=True) == " I 雪\n<|end|>"
    assert as_text(["▁Z", "ü", "<0xE9>", "<0x9B>", "<0xAA>"], byte_level=False) == " Zü雪"


def test_the_time_that_a_host_takes_from_its_guest_is_counted():
    assert threads.stolen_share("cpu  50 10 15 9000 7 0 3 25 0 0\ncpu0 1 1 1 1 1 1 1 1 0 0") == 0.25


def test_a_busy_machine_gets_one_thread():
    spinning = [
        subprocess.Popen([sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE)
        for _ in range(os.cpu_count())
    ]
    try:
        for process in spinning:
            process.stdout.readline()
        assert threads.usable(2) == 1
    finally:
        for process in spinning:
            process.kill()
            process.communicate()
