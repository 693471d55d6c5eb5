"""Faults that have had a wrong cause, or none. Those of servers are in tests/servers."""

import shutil

import numpy as np
import pytest

from harness.explain.weight_patterns import pattern_of
from harness.golden import stream
from harness.report.merge import merge
from harness.report.model import load_report
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.comparison import compare_tokenizers
from harness.tokenizer.request import TokenizerRequest
from tests.helpers import artifact_of, case_of, tensor_of, write_case
from tests.models import BERT, GPT2, LLAMA
from tests.planted.artifacts import edited_export, edited_gguf, frozen_export
from tests.planted.checkpoints import edited_checkpoint, rewrite_model

MATRIX = stream.normal("matrix", (64, 64)).astype(np.float32)
OPT = {"model_type": "opt", "vocab_size": 512, "hidden_size": 64, "ffn_dim": 128, "word_embed_proj_dim": 64}
OPT |= {"num_hidden_layers": 2, "num_attention_heads": 4}


def causes(explanation):
    return " ".join(cause.text for cause in explanation.causes if not cause.is_a_clue)


@pytest.mark.parametrize(
    ("stored", "pattern"),
    [
        (MATRIX.T, "is transposed"),
        (MATRIX[::-1], "has its rows permuted"),
        (MATRIX[:, ::-1], "has its columns permuted"),
        (np.roll(MATRIX, 2, axis=0), "has its rows shifted by 2"),
        (MATRIX * -3, "is scaled by -3"),
        (MATRIX * 0, "has only the value 0"),
        (stream.normal("other", (64, 64)), "has values that are unrelated to the reference's, as noise is"),
        (MATRIX * (np.arange(64) < 60)[:, None], "has 4 zeroed rows, from number 60"),
        (MATRIX + 0.1 * stream.normal("other", (64, 64)), ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_pattern_of_a_wrong_tensor(stored, pattern):
    assert pattern_of(tensor_of(MATRIX), [tensor_of(np.float32(stored))]) == pattern


@pytest.mark.parametrize(
    "variant",
    [
        {"backend": "ctranslate2"},
        {"backend": "transformers"},
        pytest.param(
            {"backend": "llama.cpp", "convert": {"quantization": "Q4_0"}}, marks=pytest.mark.needs("llama.cpp")
        ),
    ],
    ids=lambda variant: variant["backend"],
)
def test_the_pattern_in_each_engines_files(explained, folders, pool, settings, tmp_path, variant):
    name = "model.layers.0.self_attn.v_proj.weight"
    wrong = edited_checkpoint(folders(LLAMA)[0], tmp_path / "x", weights=lambda x: x.update({name: x[name][:, ::-1]}))
    path = pool.wait(artifact_of({"model": str(wrong)}, variant, pool, settings))[1]
    explanation = explained(case_of(LLAMA, backend=variant["backend"], path=str(path)), is_thorough=False)
    assert f"The weights are wrong: {name} has its columns permuted." in causes(explanation)


def test_weights_that_went_through_bfloat16_are_not_another_checkpoint(run, folders, tmp_path):
    def cast(tensors):
        tensors.update(
            {name: (x.view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32) for name, x in tensors.items()}
        )

    path = folders({"model": str(edited_checkpoint(folders(LLAMA)[0], tmp_path / "x", weights=cast))})[1]
    (cell,) = run(case_of(LLAMA, path=str(path))).cells
    assert "has been rounded to bfloat16 on its way" in cell.reason


@pytest.mark.needs("llama.cpp")
def test_keys_permuted_for_the_wrong_number_of_heads(explained, pool, settings, tmp_path):
    def interleaved(heads):
        return np.arange(32).reshape(heads, 2, -1).swapaxes(1, 2).ravel()

    def permute(tensors):
        for name in (name for name in tensors if ".attn_k." in name):
            tensors[name] = tensors[name][interleaved(2).argsort()][interleaved(4)]

    folder = pool.wait(artifact_of({"architecture": LLAMA}, {"backend": "llama.cpp"}, pool, settings))[1]
    file = edited_gguf(folder / "model.gguf", tmp_path / "wrong.gguf", tensors=permute)
    found = causes(explained(case_of(LLAMA, backend="llama.cpp", path=str(file)), is_thorough=False))
    assert "k_proj.weight has its rows permuted for 4 heads, and the engine takes them to be permuted for 2" in found


def test_opt_without_its_last_norm(explained, copy_of):
    rewrite_model(folder := copy_of(OPT), lambda x: [x.pop(f"decoder/layer_norm/{name}") for name in ("gamma", "beta")])
    explanation = explained(case_of(OPT, path=str(folder)), is_thorough=False)
    assert "model.decoder.final_layer_norm.weight is missing;" in causes(explanation)
    assert "final_layer_norm" in explanation.cell.reason and not explanation.cell.not_examined


def test_a_space_after_each_special_token(chat_model):
    class AddsSpaces(Tokenizer):
        def encode(self, text, *, add_special_tokens):
            for token in reference.all_special_tokens:
                text = text.replace(token, f"{token} ")
            return trained.encode(text).ids

    import tokenizers
    import transformers

    reference = transformers.AutoTokenizer.from_pretrained(chat_model)
    trained = tokenizers.Tokenizer.from_file(str(chat_model / "tokenizer.json"))
    given = {"prompts": [], "recorded": [], "languages": (None, None), "end_ids": [2], "generates": True}
    given["has_token_types"] = False
    request = TokenizerRequest(title="it", reference=str(chat_model), fingerprint="", tokens=49152, longest=99, **given)
    ((reason, example, _),), _ = compare_tokenizers(AddsSpaces(chat_model), request, str)
    assert reason.endswith("it puts a space after each special token")
    assert '["b", ' in example and '[" b", ' in example


@pytest.mark.slow
def test_inputs_of_a_graph_that_are_swapped_or_ignored(explained, pool, settings, tmp_path):
    def swap_inputs(model):
        other = {"attention_mask": "token_type_ids", "token_type_ids": "attention_mask"}
        for node in model.graph.node:
            node.input[:] = [other.get(name, name) for name in node.input]

    def found(model, make):
        sound = pool.wait(artifact_of({"architecture": model}, {"backend": "onnxruntime"}, pool, settings))[1]
        path = make(sound, tmp_path / model["model_type"])
        return causes(explained(case_of(model, backend="onnxruntime", path=str(path)), is_thorough=False))

    assert "attention_mask and token_type_ids are swapped" in found(BERT, lambda *x: edited_export(*x, swap_inputs))
    assert "takes position_ids, and ignores it" in found(GPT2, lambda *x: frozen_export(*x, "position_ids"))


def test_a_matrix_says_that_no_converter_ran(call, folders, tmp_path):
    variant = {"backend": "ctranslate2", "path": str(folders(LLAMA)[1])}
    write_case(tmp_path, "a", reference={"architecture": LLAMA}, variants={"mine": variant})
    said = [call("matrix", "a", "--vary", f"{axis}=4.9.1").stdout for axis in ("ctranslate2", "ctranslate2.runtime")]
    assert ["the variant mine has a `path`, so no converter ran" in text for text in said] == [True, False]


def test_two_files_in_one_report_folder(call, folders, tmp_path):
    (tmp_path / "prompts.txt").write_text("▁5 ▁6 ▁7\n")
    source, sound = folders(LLAMA)
    for name in ("a", "b"):
        folder = shutil.copytree(sound, tmp_path / name / "model")
        rewrite_model(folder, lambda x, name=name: x["decoder/layer_norm/gamma"].__imul__(1 if name == "a" else 2))
        call("check", source, folder, "--static", "--prompts", "prompts.txt", "--report-dir", name)
    merged = merge([(load_report(tmp_path / name), tmp_path / name) for name in ("a", "b")], tmp_path / "merged")
    assert [(cell.name.split("/")[-2], cell.failed) for cell in merged.cells] == [("a", False), ("b", True)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("rows out of order", "answers in another order"), ("nonsense after a tie", "lies in its generation loop")],
)
def test_a_fault_that_only_generation_shows(explained, fault, cause):
    assert cause in causes(explained(fault, ranks=1, is_thorough=False))
