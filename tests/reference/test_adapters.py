"""Adapters as people save them. The reference has to be what PEFT itself computes."""

import shutil

import numpy as np
import pytest

from harness.golden.golden import load_golden
from harness.support.errors import HarnessError
from tests.helpers import made_once
from tests.models import BERT, LLAMA

pytestmark = pytest.mark.usefixtures("merging_with_torch_imported")

TIED = LLAMA | {"tie_word_embeddings": True, "attention_bias": False}
PROMPTS = {"prompts": ["▁5 ▁6 ▁7", "▁9 ▁10"], "max_new_tokens": 3}
SAVE = """
import sys, numpy, peft, torch, transformers
llama, bert, folder = sys.argv[1:]
def save(name, base, auto="CausalLM", added=0, labels={}, **options):
    torch.manual_seed(0)
    model, tokenizer = getattr(transformers, "AutoModelFor" + auto).from_pretrained(base, **labels), None
    if added:
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens([f"<new {number}>" for number in range(added)])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.save_pretrained(f"{folder}/{name}")
    task = {"CausalLM": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}[auto]
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=4, **options)).eval()
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(f"{folder}/{name}")
    numpy.save(f"{folder}/{name}.npy", model(input_ids=torch.tensor([[5, 6, 7]])).logits[0].detach())
save("output", llama, target_modules=["q_proj", "lm_head"])
save("embedding", llama, target_modules=["q_proj", "embed_tokens"])
save("kept-tied", llama, target_modules=["q_proj", "embed_tokens"], ensure_weight_tying=True)
save("saved-modules", llama, added=3, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
save("resized", llama, added=3, target_modules=["q_proj"])
save("new-rows", llama, added=3, target_modules=["q_proj"], trainable_token_indices=[5, 512, 513, 514])
save("classifier", bert, "SequenceClassification", labels={"num_labels": 3})
save("scorer", llama, "SequenceClassification", labels={"num_labels": 3})
"""


@pytest.fixture
def saved(folders, script):
    return made_once("adapters", lambda folder: script(SAVE, folders(TIED)[0], folders(BERT)[0], folder))


@pytest.mark.parametrize("name", ["output", "embedding", "kept-tied", "saved-modules", "resized", "new-rows"])
@pytest.mark.slow
def test_an_adapter_of_a_tied_decoder_is_what_peft_computes(run, saved, name, tmp_path):
    report = run(
        {"model": str(saved / name)}, {"x": {"backend": "ctranslate2"}}, inputs=PROMPTS, goldens=tmp_path / "g"
    )
    (golden,) = map(load_golden, (tmp_path / "g").iterdir())
    entry, logits = golden["prompt 1"], np.load(saved / f"{name}.npy")[-1]
    expected = (logits - np.logaddexp.reduce(logits))[entry.ids[0]]
    assert (entry.prompt, golden.facts.width) == ([5, 6, 7], len(logits))
    assert entry.sketch.values[0, 1:33] == pytest.approx(expected, abs=1e-4)
    assert report.cells[0].verdict == "pass", report.cells[0].reason


@pytest.mark.slow
def test_what_merge_and_unload_makes_of_a_tied_output_layer_fails(run, saved, folders, script, tmp_path):
    program = "import sys, peft; peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]).merge_and_unload()"
    merged = shutil.copytree(folders(TIED)[0], tmp_path / "merged")
    script(f"{program}.save_pretrained(sys.argv[2])", saved / "embedding", merged)
    variants = {"x": {"backend": "ctranslate2", "path": str(folders({"model": str(merged)})[1])}}
    (cell,) = run({"model": str(saved / "embedding")}, variants, inputs=PROMPTS).cells
    assert (cell.verdict, "lm_head.weight" in cell.reason) == ("drift", True), cell.reason


@pytest.mark.parametrize("name", ["classifier", "scorer"])
@pytest.mark.slow
def test_an_adapter_for_classification_brings_its_head(run, saved, name, tmp_path):
    report = run(
        {"model": str(saved / name)}, {"x": {"backend": "transformers"}}, inputs=PROMPTS, goldens=tmp_path / "g"
    )
    (cell,), label = report.cells, np.load(saved / f"{name}.npy").argmax()
    assert (cell.verdict, cell.outputs[0].output) == ("pass", f"LABEL_{label}")


@pytest.mark.slow
def test_a_head_that_was_not_saved_is_refused(run, saved, tmp_path):
    from safetensors.numpy import load_file, save_file

    file = shutil.copytree(saved / "classifier", tmp_path / "a") / "adapter_model.safetensors"
    save_file({name: x for name, x in load_file(file).items() if "classifier" not in name}, file)
    with pytest.raises(HarnessError, match="classifier"):
        run({"model": str(file.parent)}, {"x": {"backend": "transformers"}}, inputs=PROMPTS)
