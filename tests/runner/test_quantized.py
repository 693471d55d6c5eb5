"""A quantized folder is three links: its weights, its graph and its kernels."""

import re
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from harness.case.case import load_case
from harness.case.options import CheckOptions
from harness.checks.weights import CHECKSUMS
from harness.engines.ctranslate2.artifact import ConvertedFolder
from harness.golden.golden import load_golden
from harness.runner.check import case_for_check
from harness.runner.run import Run
from harness.weights.by_checksum import compare_by_checksum
from harness.weights.judge import judge_weights
from tests.conftest import ROOT
from tests.helpers import case_of, probes, verdicts, write_case
from tests.models import BERT, GPT2, LLAMA, M2M, T5, WHISPER
from tests.planted.catalogue import ATTENTION, MLP, add, change, fine_tune
from tests.planted.checkpoints import edited_checkpoint, quantize, rewrite_model, swap, tensor_in

CT2 = {"backend": "ctranslate2"}
FLAN = "google/flan-t5-small"


@pytest.fixture
def folder_of(folders, tmp_path):
    """An edited checkpoint's conversion."""

    def convert(model, stored="int8", **edits):
        checkpoint = edited_checkpoint(folders(model)[0], tmp_path / f"edited-{stored}", **edits)
        return str(folders({"model": str(checkpoint)}, stored)[1])

    return convert


@pytest.mark.parametrize("model", [LLAMA, T5, GPT2, M2M, BERT, WHISPER], ids=lambda model: model["model_type"])
@pytest.mark.slow
def test_a_sound_folder_is_held_to_float32s_limit_in_every_stored_type(run, model):
    options = [{"quantization": x} for x in ("int8", "float16", "bfloat16", "int8_bfloat16")]
    options.append({"quantization": "int8_float16", "load_as_float16": True})
    for cell in run(model, {x["quantization"]: CT2 | {"convert": x} for x in options}).cells:
        assert (cell.verdict, probes(cell)["weights"]) == ("pass", "pass"), (cell.variant, cell.reason)
        assert (cell.hides_below < 1e-3, cell.probes[1].ratios["rounded"] < 4, cell.notes) == (True, True, [])


@pytest.mark.parametrize("stored", ["bfloat16", "int8_float32", "int8_bfloat16"])
def test_weights_that_were_rounded_twice_are_not_checked_and_no_false_alarm(run, stored):
    (cell,) = run(LLAMA, {"x": CT2 | {"convert": {"quantization": stored, "load_as_float16": True}}}, strict=True).cells
    assert (cell.verdict, [x.name for x in cell.not_examined]) == ("inconclusive", ["weights"])


@pytest.mark.parametrize("model", [LLAMA, T5, BERT, WHISPER], ids=lambda model: model["model_type"])
def test_a_base_in_place_of_its_fine_tune_is_another_checkpoint(run, folder_of, model):
    variant = CT2 | {"path": folder_of(model, weights=fine_tune), "dtypes": ["float32", "int8"]}
    for cell in run(model, {"x": variant}).cells:
        assert (cell.verdict, cell.link) == ("drift", "weights")
        assert cell.reason.startswith("it is another checkpoint of the same architecture")


def unmerged_adapter(tensors):
    for name in (name for name in tensors if name.endswith(("q_proj.weight", "v_proj.weight"))):
        tensors[name] += 0.01 * np.outer(tensors[name][:, 0], tensors[name][1])


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (add("model.embed_tokens.weight", 511, 0.01), "model.embed_tokens.weight has one wrong row, number 511"),
        (add(ATTENTION + "k_proj.weight", (3, 5), 0.05), f"{ATTENTION}k_proj.weight has one wrong row, number 3"),
        (change(MLP + "up_proj.weight", lambda w: w * 1.01), f"{MLP}up_proj.weight is scaled by 1.01"),
        (change(MLP + "up_proj.weight", lambda w: w[:, ::-1]), f"{MLP}up_proj.weight has other values"),
        (change(ATTENTION + "v_proj.bias", np.zeros_like), f"{ATTENTION}v_proj.bias is missing"),
        (
            lambda t: swap(t, MLP + "gate_proj.weight", MLP + "up_proj.weight"),
            f"{MLP}up_proj.weight and {MLP}gate_proj.weight are swapped",
        ),
        (lambda t: swap(t, MLP + "up_proj.weight", "model.layers.0.mlp.up_proj.weight"), "up_proj.weight are swapped"),
        (unmerged_adapter, "another checkpoint of the same architecture: 4 of"),
    ],
    ids=["a rare row", "a fused row", "a scale", "other values", "a bias", "two kinds", "two layers", "an adapter"],
)
def test_a_failure_names_the_tensors_and_how_they_are_wrong(run, folder_of, edit, said):
    (cell,) = run(LLAMA, {"x": CT2 | {"path": folder_of(LLAMA, weights=edit)}}).cells
    assert (cell.verdict, cell.link, said in cell.reason) == ("drift", "weights", True), cell.reason


@pytest.mark.parametrize(
    ("model", "stored", "name"),
    [
        (T5, "decoder/layer_norm/gamma", "decoder.final_layer_norm.weight"),
        (LLAMA, "decoder/layer_norm/gamma", "model.norm.weight"),
        (LLAMA, "decoder/layer_1/ffn/layer_norm/gamma", "model.layers.1.post_attention_layernorm.weight"),
    ],
)
def test_a_zeroed_norm_is_named_from_the_files_alone(run, copy_of, model, stored, name):
    tensor_in(folder := copy_of(model), stored)[:] = 0
    (cell,) = run(model, {"x": CT2 | {"path": str(folder)}}, static=True).cells
    assert (cell.verdict, f"{name} is all zeros" in cell.reason) == ("drift", True), cell.reason


def test_a_zeroed_bias_outside_the_layers_is_named_from_the_files_and_fails_when_run(run, copy_of):
    tensor_in(folder := copy_of(GPT2), "decoder/layer_norm/beta")[:] = 0
    variants = {"x": CT2 | {"path": str(folder)}}
    (cell,) = run(GPT2, variants, static=True).cells
    assert (cell.verdict, "transformer.ln_f.bias is missing, or has other values" in cell.reason) == ("drift", True)
    assert run(GPT2, variants).cells[0].verdict == "drift"


def test_a_norm_that_the_reference_has_as_zeros_is_no_fault(run, folders, tmp_path):
    def untrained(tensors):
        for name in (name for name in tensors if "norm" in name):
            tensors[name][:] = 0  # Gemma adds 1

    gemma = LLAMA | {"model_type": "gemma", "attention_bias": False, "head_dim": 16}
    reference = edited_checkpoint(folders(gemma)[0], tmp_path / "gemma", weights=untrained)
    (cell,) = run({"model": str(reference)}, {"x": CT2}, static=True).cells
    unpaired = [x.item for x in cell.not_examined if x.item.endswith(("gamma", "weight"))]
    assert (probes(cell)["weights"], unpaired) == ("pass", [])


def test_another_layout_of_the_same_model_is_no_fault(run, folder_of):
    def move_a_factor(tensors):
        tensors[MLP + "up_proj.weight"] *= 4
        tensors[MLP + "down_proj.weight"] /= 4

    variant = CT2 | {"path": folder_of(LLAMA, weights=move_a_factor), "dtypes": ["float32", "int8"]}
    assert set(verdicts(run(LLAMA, {"x": variant})).values()) == {"pass"}


def test_the_graph_and_the_kernels_are_told_apart(run, folder_of, folders):
    both = {"dtypes": ["float32", "int8"]}
    variants = {
        "graph": CT2 | both | {"path": folder_of(GPT2, config={"activation_function": "gelu"})},
        "kernels": CT2 | both | {"path": str(folders(GPT2, "int8")[1]), "backend": "tests.planted.engines:NoisyInInt8"},
    }
    variants["kernels"]["load"] = {"engine": "ctranslate2"}
    cells = run(GPT2, variants).cells
    assert [(cell.verdict, cell.link) for cell in cells] == [
        ("drift", "graph"),
        ("drift", "graph"),
        ("pass", ""),
        ("drift", "kernels"),
    ]
    assert (probes(cells[1])["batched"], probes(cells[1])["settings"]) == ("pass", "drift")
    links = [{x.link for x in cell.probes if x.subject in ("batched", "greedy")} for cell in cells]
    assert links == [{"graph"}, {"kernels"}, {"graph"}, {"kernels"}]
    assert [any("can hide a fault" in note for note in cell.notes) for cell in cells] == [False, True, False, True]
    # What is shown leaves out the weights' own rounding, as the verdict does.
    wrong, _, sound, _ = (cell.evidence for cell in cells)
    assert (max(wrong.errors) > wrong.limit, max(sound.errors) > sound.limit) == (True, False)
    got, due = map(float, re.findall(r"-\d+\.\d+", next(x for x in cells[0].probes if x.used == cells[0].used).where))
    assert abs(got - due) == pytest.approx(max(wrong.errors), rel=0.05)


def test_a_folder_of_mixed_types_has_a_sharp_graph_too(run, folder_of, tmp_path):
    folder = shutil.copytree(folder_of(GPT2, "float32", config={"activation_function": "gelu"}), tmp_path / "mixed")
    rewrite_model(folder, lambda tensors: quantize(tensors, "decoder/layer_0/ffn/linear_0/weight"))
    (cell,) = run(GPT2, {"x": CT2 | {"path": str(folder)}}).cells
    assert (cell.verdict, cell.link, probes(cell)["weights"]) == ("drift", "graph", "pass")


def test_both_links_work_offline_from_the_golden(run, folders, folder_of, tmp_path):
    model = shutil.copytree(folders(GPT2)[0], tmp_path / "model")
    variants = {
        "sound": CT2 | {"path": str(folders(GPT2, "int8")[1])},
        "graph": CT2 | {"path": folder_of(GPT2, config={"activation_function": "gelu"})},
        "weights": CT2 | {"path": folder_of(GPT2, "bfloat16", weights=add("transformer.wte.weight", 511, 0.1))},
    }
    case = write_case(tmp_path, "x", reference={"model": "../model"}, inputs={"prompts": "▁5 ▁6"}, variants=variants)
    run(load_case(case))
    shutil.rmtree(model)
    assert [cell.link for cell in run(load_case(case), frozen=True).cells] == ["", "graph", "weights"]


def test_a_golden_of_format_1_gets_its_checksums_from_the_reference(run, tmp_path):
    (tmp_path / "goldens").mkdir()
    shutil.copy(ROOT / "tests/formats/golden-1.safetensors", tmp_path / "goldens/x.safetensors")
    reference = {"architecture": {key: value for key, value in LLAMA.items() if key != "attention_bias"}}
    case = write_case(tmp_path, "x", reference=reference, variants={"x": CT2 | {"convert": {"quantization": "int8"}}})
    (cell,) = run(load_case(case), frozen=True).cells
    assert (cell.verdict, probes(cell)["weights"], "rounded" in cell.probes[1].ratios) == ("pass", "pass", True)


def test_a_backend_brings_a_precision_of_its_own(run):
    own = {"backend": "tests.planted.engines:Int4"}
    report = run(LLAMA, {"sound": own | {"dtypes": ["float32", "int8"]}, "slip": own | {"load": {"norm": 1.001}}})
    assert list(verdicts(report).values()) == ["pass", "pass", "drift"], report.cells[1].reason
    assert (report.cells[0].hides_below < 1e-3, report.cells[1].computed) == (True, "int4")


@pytest.mark.slow
def test_explain_works_on_the_sharp_link(explained):
    explanation = explained(case_of(LLAMA | {"hidden_act": "gelu"}, convert={"quantization": "int8"}))
    (cause,) = [x for x in explanation.causes if "`hidden_act`" in x.text]
    assert cause.after < 1e-4
    script = explanation.reproducer
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1
    # With the activation that the engine does use, the script's own rounding has to match it.
    config = script.with_name("model") / "config.json"
    config.write_text(config.read_text().replace('"gelu"', '"silu"'))
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 0


@pytest.mark.thorough
def test_the_real_flan_t5_as_int8(pool, settings, folders, explained, tmp_path):
    (tmp_path / "p.txt").write_text("Who is president of united states?\nTranslate to German: Good morning.\n")

    def case(folder):
        return case_for_check(
            CheckOptions(reference=FLAN, converted=folder, prompts=tmp_path / "p.txt"), pool, settings
        )

    scaled, exact_gelu = (shutil.copytree(folders({"model": FLAN}, "int8")[1], tmp_path / name) for name in "ab")
    tensor_in(scaled, "encoder/layer_3/ffn/layer_norm/gamma")[:] *= 1.02
    cells = Run(pool, settings).run_cases([case(scaled)]).cells
    assert [(cell.dtype, cell.link) for cell in cells] == [("float32", "weights"), ("int8", "weights")]
    assert "encoder.block.3.layer.1.layer_norm.weight is scaled by 1.02 " in cells[0].reason

    for side in ("encoder", "decoder"):
        tensor_in(exact_gelu, f"{side}/activation")[0] = 3
    explanation = explained(case(exact_gelu), ranks=1)
    assert (explanation.cell.link, "`dense_act_fn`" in explanation.causes[0].text) == ("graph", True)

    artifact, golden = ConvertedFolder(scaled), load_golden(ROOT / "goldens/flan-t5-small.safetensors")
    tracemalloc.start()
    assert (
        "is scaled by 1.02" in judge_weights(compare_by_checksum(artifact.weights(), golden.part(CHECKSUMS))[0]).reason
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < max(tensor.size for tensor in artifact.folder.tensors.values())


def test_a_known_fault_that_rounding_hides_is_not_taken_for_fixed(run, folders):
    served = {"backend": "ctranslate2", "dtypes": ["float32", "int8"]}
    served["path"] = str(folders(model := T5 | {"layer_norm_epsilon": 1e-5})[1])
    declared = {"verdict": "drift", "reason": "the converter ignores the epsilon"}
    variants = {
        "any": served | {"xfail": declared},
        "named": served | {"xfail": declared | {"dtypes": served["dtypes"]}},
    }
    found = [(cell.verdict, cell.failed) for cell in run(model, variants).cells]
    assert found == [("xfail", False), ("pass", False), ("xfail", False), ("pass", True)]


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_ropes_tables_may_be_rounded_with_the_weights(run, stored):
    factors = {"type": "longrope", "long_factor": [1.03 * n for n in range(1, 9)], "short_factor": [1.07] * 8}
    model = {key: x for key, x in LLAMA.items() if "bias" not in key} | {"model_type": "phi3", "rope_scaling": factors}
    model |= {"original_max_position_embeddings": 4096, "max_position_embeddings": 8192}
    (cell,) = run(model, {"x": CT2 | {"convert": {"quantization": stored}}}, static=True).cells
    assert (cell.verdict, any("long_factor" in name for name in cell.checked["settings"])) == ("pass", True), (
        cell.reason
    )
