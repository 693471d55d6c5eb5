"""Faults that lie where no probe's output looks: a key, a token, a part of a tensor. Each has a sound twin."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from harness.engines.llama_cpp.file import read_gguf
from harness.golden.checksums import layer_of
from harness.report.model import load_report
from tests.conftest import ROOT
from tests.helpers import artifact_of, probes, unexamined
from tests.models import BERT, LLAMA, MINILM
from tests.planted.artifacts import edited_gguf
from tests.planted.checkpoints import as_embedder, edited_checkpoint, swap, with_a_real_tokenizer, with_adapter

pytestmark = pytest.mark.needs("llama.cpp")

WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "attention_bias": False}
PHI3 = {key: x for key, x in WIDE.items() if key != "attention_bias"} | {"model_type": "phi3", "sliding_window": 4096}
PHI3 |= {"max_position_embeddings": 8192, "original_max_position_embeddings": 8192}
SHORT = {"prompts": ["Hello"], "max_new_tokens": 4, "long_cap": 128}
TOOLS = Path(os.environ.get("HARNESS_LLAMA_CPP", ""), "bin")


@pytest.fixture
def made(pool, settings):
    def make(model, quantization="Q4_K_M"):
        reference = {"architecture": model} if isinstance(model, dict) else {"model": str(model)}
        variant = {"backend": "llama.cpp", "convert": {"quantization": quantization}}
        source, folder = pool.wait(artifact_of(reference, variant, pool, settings))
        return source, folder / "model.gguf"

    return make


@pytest.fixture
def checked(run):
    def check(model, *files, dtypes=("float32",), **options):
        variants = {str(n): {"backend": "llama.cpp", "path": str(x), "dtypes": dtypes} for n, x in enumerate(files)}
        return run(model if isinstance(model, dict) else {"model": str(model)}, variants, inputs=SHORT, **options).cells

    return check


@pytest.fixture
def chat(made, tmp_path):
    seeded, _ = made(WIDE | {"vocab_size": 49152, "tie_word_embeddings": True}, "F16")
    return with_a_real_tokenizer(seeded, tmp_path / "chat")


def tool(name, *arguments):
    subprocess.run([TOOLS / name, *map(str, arguments)], check=True, capture_output=True)


@pytest.mark.skipif(not (TOOLS / "llama-imatrix").exists(), reason="it takes a build with llama.cpp's tools")
def test_a_base_with_an_importance_matrix_is_not_its_fine_tune(made, checked, chat, tmp_path):
    _, whole = made(chat, "F16")
    matrix = tmp_path / "imatrix.gguf"
    tool(
        "llama-imatrix", "-m", whole, "-f", ROOT / "docs/verdicts.md", "-o", matrix, "--chunks", 1, "--no-ppl", "-t", 1
    )
    for kind, share in {"IQ4_XS": 0.02, "IQ3_XXS": 0.05}.items():
        file = tmp_path / f"{kind}.gguf"
        tool("llama-quantize", "--imatrix", matrix, "--token-embedding-type", "q8_0", whole, file, kind, 1)
        tuned = edited_checkpoint(chat, tmp_path / kind, weights=with_adapter(share))
        (sound,), (base,) = (checked(model, file, static=True) for model in (chat, tuned))
        assert (sound.verdict, base.verdict, base.link) == ("pass", "drift", "weights"), sound.reason
        assert "as when an adapter was not merged" in base.reason


def test_a_file_in_which_every_matrix_differs_is_not_another_quantizers(made, checked, tmp_path):
    source, file = made(WIDE, "Q4_0")
    halves = read_gguf(made(WIDE, "F16")[1]).tensors
    outside = {
        name: np.array(halves[name].content()).view(np.float16) for name in ("token_embd.weight", "output.weight")
    }
    file = edited_gguf(file, tmp_path / "plain.gguf", tensors=lambda tensors: tensors.update(outside))
    tuned = edited_checkpoint(source, tmp_path / "tuned", weights=with_adapter(0.01))
    (sound,), (base,) = checked(WIDE, file, static=True), checked(tuned, file, static=True)
    assert (sound.verdict, probes(base)["weights"], "an adapter was not merged" in base.reason) == (
        "pass",
        "drift",
        True,
    )


@pytest.mark.parametrize("kind", ["Q4_K_S", "IQ4_XS"])
def test_a_part_of_a_fused_tensor_and_zeroed_blocks_are_named(made, checked, tmp_path, kind):
    def scale_the_keys(tensors):
        tensors["model.layers.1.self_attn.qkv_proj.weight"][256:384] *= 1.05

    source, file = made(PHI3, kind)
    _, scaled = made(edited_checkpoint(source, tmp_path / "scaled", weights=scale_the_keys), kind)
    zeroed = edited_gguf(file, tmp_path / "z.gguf", tensors=lambda x: x["blk.0.ffn_up.weight"][300:320].fill(0))
    sound, keys, blocks = checked(PHI3, file, scaled, zeroed, static=True)
    assert (sound.verdict, keys.verdict, blocks.verdict) == ("pass", "drift", "drift"), sound.reason
    assert "layers.1.self_attn.qkv_proj.weight is scaled by 1.0" in keys.reason
    assert "in the keys (rows 256 to 383)" in keys.reason
    assert "gate_up_proj.weight has 20 blocks of zeros or of other values, in the up projection" in blocks.reason


def test_every_tokens_type_each_stop_and_each_merge_count(made, checked, chat, tmp_path):
    _, file = made(chat, "Q8_0")
    metadata = read_gguf(file).metadata
    tokens, merges = metadata["tokenizer.ggml.tokens"], list(metadata["tokenizer.ggml.merges"])
    swap(merges, 40_000, 40_001)

    def typed(token, kind):
        kinds = list(metadata["tokenizer.ggml.token_type"])
        kinds[tokens.index(token)] = kind
        return {"tokenizer.ggml.token_type": kinds}

    changes = {
        '"<jupyter_output>" is a special token, and is typed as an ordinary word': typed("<jupyter_output>", 1),
        '"Ġharbour" is an ordinary word, and is not typed as one': typed("Ġharbour", 3),
        'names "Ġthe", an ordinary word, so llama.cpp would stop there': {"tokenizer.ggml.eot_token_id": 260},
        "merges differs from the reference's: entry 40,000": {"tokenizer.ggml.merges": merges},
    }
    files = [edited_gguf(file, tmp_path / f"{n}.gguf", metadata=x) for n, x in enumerate(changes.values())]
    sound, *wrong = checked(chat, file, *files)
    assert (sound.verdict, sound.not_examined) == ("pass", [])
    assert [(cell.verdict, words in cell.reason) for cell, words in zip(wrong, changes, strict=True)] == [
        ("mismatch", True)
    ] * 4


def test_the_tokenizer_keys_of_newer_converters(made, checked, chat, tmp_path):
    _, file = made(chat, "Q8_0")
    usual = {"tokenizer.ggml.clean_spaces": False, "tokenizer.ggml.normalizer.lowercase": False}
    changes = [usual | {"tokenizer.ggml.normalizer.nfc": x} for x in (False, True)]
    sound, normalizing = checked(
        chat, *(edited_gguf(file, tmp_path / f"{n}.gguf", metadata=x) for n, x in enumerate(changes))
    )
    assert (sound.verdict, normalizing.verdict) == ("pass", "mismatch"), sound.reason
    assert "the reference does not normalize text" in normalizing.reason


def test_a_window_is_compared_as_a_value_and_is_never_taken_for_applied(made, checked, tmp_path):
    _, file = made(PHI3, "Q8_0")
    changes = [{"phi3.attention.sliding_window": 256}, {"phi3.attention.novel_gate": 1, "phi3.context_length": 512}]
    files = [edited_gguf(file, tmp_path / f"{n}.gguf", metadata=x) for n, x in enumerate(changes)]
    sound, narrow, novel = checked(PHI3, file, *files)
    assert (sound.verdict, list(unexamined(sound))) == ("inconclusive", ["the sliding window of 4,096 tokens"])
    assert (narrow.verdict, probes(narrow)["batched"]) == ("drift", "pass")
    assert narrow.reason.startswith("phi3.attention.sliding_window is 256, and the reference's is 4,096")
    assert (novel.verdict, "phi3.attention.novel_gate" in unexamined(novel)) == ("inconclusive", True)
    assert "context_length is 512" in str(novel.out_of_scope)


def test_llama_3s_table_of_frequencies_is_held_to_the_config(made, checked, tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = WIDE | {"rope_theta": 5e5, "rope_scaling": rope | {"original_max_position_embeddings": 8192}}
    model |= {"max_position_embeddings": 131072}
    _, file = made(model, "Q8_0")
    slow = edited_gguf(file, tmp_path / "slow.gguf", tensors=lambda x: x["rope_freqs.weight"][-1:].fill(32))
    sound, wrong = checked(model, file, slow, static=True)
    assert (sound.verdict, wrong.verdict, "rope_freqs.weight" in wrong.reason) == ("pass", "drift", True)
    assert checked(model, file)[0].not_examined == []


def test_an_embedder_is_judged_by_its_own_pooling(made, checked, tmp_path):
    model = as_embedder(made(BERT | {"vocab_size": 30522}, "F32")[0], tmp_path / "embedder")
    for file in Path(snapshot_download(MINILM, allow_patterns="tokenizer*.json")).glob("tokenizer*.json"):
        shutil.copyfile(file, model / file.name)
    _, file = made(model, "F16")
    files = [edited_gguf(file, tmp_path / f"{x}.gguf", metadata={"bert.pooling_type": x}) for x in (None, 2)]
    cells = checked(model, file, *files, dtypes=("float32", "float16"))
    assert [cell.verdict for cell in cells] == ["pass"] * 2 + ["drift"] * 4, cells[0].reason
    assert [probes(cell)["head"] for cell in cells] == ["pass", "pass", "skip", "skip", "drift", "drift"]
    assert "bert.pooling_type is unset, and the reference pools by mean" in cells[2].reason
    assert cells[0].worst_cosine > 0.9999 > 0.999 > cells[4].worst_cosine


def test_a_tensor_that_pairs_with_nothing_is_never_passed_over(made, checked, tmp_path):
    def noise(tensors):
        tensors["token_embd.weight"] = tensors["token_embd.weight"][::-1].copy()

    def reorder(tensors, by_layer=True):
        """The same function, with the feed-forward units in another order."""
        for name in (name for name in tensors if ".mlp." in name):
            order = np.random.default_rng(layer_of(name) if by_layer else 0).permutation(256)
            tensors[name] = np.take(tensors[name], order, axis=int("down_proj" in name))

    source, file = made(WIDE, "Q8_0")
    edits = [noise, lambda x: x.pop("output.weight"), lambda x: swap(x, "blk.0.attn_q.weight", "blk.1.attn_q.weight")]
    files = [edited_gguf(file, tmp_path / f"{n}.gguf", tensors=x) for n, x in enumerate(edits)]
    embedding, output, swapped = checked(WIDE, *files, static=True)
    assert "model.embed_tokens.weight is missing, or has other values" in embedding.reason
    assert "lm_head.weight is missing" in output.reason
    assert "q_proj.weight are swapped" in swapped.reason

    _, reordered = made(edited_checkpoint(source, tmp_path / "layout", weights=reorder), "Q8_0")
    broken = edited_gguf(
        reordered, tmp_path / "b.gguf", tensors=lambda x: swap(x, "blk.0.ffn_up.weight", "blk.0.ffn_down.weight")
    )
    _, alike = made(edited_checkpoint(source, tmp_path / "alike", weights=lambda x: reorder(x, False)), "Q8_0")
    layout, wrong, learned = checked(WIDE, reordered, broken, alike)
    assert (learned.verdict, learned.hides_below < 1e-3) == ("pass", True)
    assert (layout.verdict, wrong.verdict) == ("inconclusive", "drift"), layout.reason
    assert {"the reference's model.layers.0.mlp.up_proj.weight", "tensor blk.1.ffn_down.weight"} < set(
        unexamined(layout)
    )


def test_the_harnesss_own_loop_is_not_shown_as_the_engines_stopping(made, checked):
    (cell,) = checked(WIDE, made(WIDE, "Q8_0")[1], strict=True)
    assert (cell.verdict, probes(cell)["stopping"]) == ("pass", "skip")
    assert any("but not where it stops" in note for note in cell.notes)


def test_static_says_that_it_ran_no_model_and_never_passes_under_strict(made, call, tmp_path):
    model = with_a_real_tokenizer(made(LLAMA | {"vocab_size": 49152}, "F16")[0], tmp_path / "chat")
    _, file = made(model, "Q8_0")
    done = call("check", model, file, "--static")
    (cell,) = load_report(tmp_path / "reports/latest").cells
    assert (done.returncode, "not covered: " in done.stdout, "No model was run" in done.stdout) == (0, True, True)
    assert (probes(cell), cell.trace) == (dict.fromkeys(("audit", "tokenizer", "weights", "settings"), "pass"), "")
    assert call("check", model, file, "--static", "--strict").returncode == 3
    wrong = edited_gguf(file, tmp_path / "rope.gguf", metadata={"llama.rope.freq_base": 10100.0})
    done = call("check", model, wrong, "--static")
    assert (done.returncode, "llama.rope.freq_base is 10,100, and the reference's is 10,000" in done.stdout) == (
        1,
        True,
    )


def test_a_declared_drift_does_not_excuse_a_files_shuffled_tensors(made, run, tmp_path):
    _, file = made(model := WIDE | {"hidden_act": "gelu"}, "Q8_0")
    shuffled = edited_gguf(
        file, tmp_path / "s.gguf", tensors=lambda x: swap(x, "blk.0.ffn_up.weight", "blk.0.ffn_gate.weight")
    )
    declared = {"backend": "llama.cpp", "xfail": {"verdict": "drift", "reason": "It ignores the activation."}}
    known, second = run(model, {x.stem: declared | {"path": str(x)} for x in (file, shuffled)}, inputs=SHORT).cells
    assert (known.verdict, second.failed, "are swapped" in second.reason) == ("xfail", True, True)


def test_a_type_that_has_only_a_bound_cannot_tell(made, checked, tmp_path):
    import gguf

    _, file = made(WIDE, "Q8_0")
    content = bytearray(file.read_bytes())
    # The type stands after the tensor's name, its number of axes, and the two axes.
    at = content.index(name := b"blk.0.ffn_up.weight") + len(name) + 4 + 2 * 8
    content[at] = gguf.GGMLQuantizationType.IQ2_XXS
    (coarse := tmp_path / "coarse.gguf").write_bytes(content)
    gaps = [[x.name for x in cell.not_examined] for cell in checked(WIDE, file, coarse, static=True)]
    assert ("coarse-types" in gaps[0], "coarse-types" in gaps[1]) == (False, True)
