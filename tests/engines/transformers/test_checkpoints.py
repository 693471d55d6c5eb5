"""Hugging Face folders as artifacts: cast, and quantized by llm-compressor, auto-round and bitsandbytes."""

import shutil

import pytest

from harness.report.words import verdict_on_failure
from tests.helpers import made_once, unexamined
from tests.models import LLAMA
from tests.planted import schemes
from tests.planted.checkpoints import edit_json
from tests.planted.schemes import edited

WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "attention_bias": False}
SCHEMES = ("FP8", "W8A8", "W4A16", "GPTQ", "AWQ", "NF4", "FP8-layout", "GPTQ-layout", "AWQ-layout")
OTHERS = ("FP8-static", "FP8-block", "W8A8-static", "FP4", "LLM.int8")
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def source(folders):
    return folders({"architecture": WIDE, "recipe": 2})[0]


@pytest.fixture
def quantized(source):
    """The tools start slowly, so one test makes every scheme for all."""
    return made_once("quantized", lambda folder: schemes.quantize(source, folder, *SCHEMES, *OTHERS, "rotated"))


@pytest.fixture
def cells_of(run, source):
    def check(*paths, reference=source, dtypes=("float32",), **options):
        variants = {x.name: {"backend": "transformers", "path": str(x), "dtypes": dtypes} for x in paths}
        inputs = {"max_new_tokens": 8, "long_cap": 128}
        return run({"model": str(reference)}, variants, inputs=inputs, **options).cells

    return check


def test_a_cast_checkpoint_passes_and_one_with_a_changed_matrix_does_not(cells_of, source, tmp_path):
    def to_float16(tensors):
        tensors.update({name: x.half() for name, x in tensors.items()})

    cast = edited(source, tmp_path / "cast", to_float16)
    scaled = edited(cast, tmp_path / "scaled", lambda tensors: tensors[f"{UP}.weight"].mul_(1.01))
    sound, wrong = cells_of(cast, scaled)
    assert (sound.verdict, unexamined(sound)) == ("pass", {})
    assert wrong.verdict == "drift" and f"{UP}.weight is scaled by 1.01" in wrong.reason


@pytest.mark.parametrize("scheme", [*SCHEMES, *OTHERS])
@pytest.mark.slow
def test_a_sound_folder_passes_with_no_option_and_nothing_unexamined(call, source, quantized, scheme):
    done = call("check", source, quantized / scheme, "--strict", "--max-new-tokens", 8, "--long-cap", 128)
    said = " ".join(done.stdout.split())
    assert done.returncode == 0, said + done.stderr
    assert "Not covered: a GPU's kernels" in said
    assert ("That can hide a change of" if scheme in ("GPTQ", "W8A8") else "quantized matrices") in said


@pytest.mark.slow
def test_auto_round_switches_sampling_on_and_that_is_named(cells_of, quantized, tmp_path):
    folder = shutil.copytree(quantized / "FP8-layout", tmp_path / "as-saved")
    shutil.copy(quantized / "FP8-layout.generation_config.json", folder / "generation_config.json")
    (cell,) = cells_of(folder)
    assert (cell.verdict, "do_sample is True, and the reference's is False" in cell.reason) == ("mismatch", True)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.slow
def test_each_fault_is_named_in_each_scheme(cells_of, source, quantized, scheme, tmp_path):
    sound = quantized / scheme
    scales, order, listed = cells_of(
        edited(sound, tmp_path / "scales", schemes.scales_times(UP, 1.1)),
        edited(sound, tmp_path / "order", schemes.packed_backwards(UP)),
        schemes.listed_as_unquantized(sound, tmp_path / "list", UP),
        static=True,
    )
    may_move_freely = scheme in ("GPTQ-layout", "AWQ-layout")  # as auto-round does, so only the output can tell
    tuned = edited(source, tmp_path / "tuned", schemes.fine_tuned(0.25 if may_move_freely else 0.05))
    (base,) = cells_of(sound, reference=tuned, static=not may_move_freely)
    assert [cell.failed for cell in (scales, order, listed, base)] == [True] * 4
    assert f"{UP}.weight is scaled by 1." in scales.reason
    assert f"{UP}.weight has its packed values in the wrong order" in order.reason
    assert f"{UP}.weight is quantized, and quantization_config lists it among" in listed.reason
    assert ("q_proj.weight errs" if may_move_freely else "another checkpoint of the same architecture") in base.reason
    assert ["adapter" in verdict_on_failure(cell)[1] for cell in (scales, order)] == [False, False]
    assert may_move_freely or "merge the adapter first" in verdict_on_failure(base)[1]


@pytest.mark.slow
def test_a_layer_that_is_left_unquantized_has_to_be_on_the_list(cells_of, quantized, tmp_path):
    folder = shutil.copytree(quantized / "W4A16", tmp_path / "unlisted")
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(ignore=[]))
    (cell,) = cells_of(folder, static=True)
    assert cell.failed and "lm_head.weight is not quantized" in cell.reason


@pytest.mark.parametrize("scheme", ["FP8-static", "W8A8-static"])
@pytest.mark.slow
def test_an_input_scale_that_clips_or_is_far_too_wide_names_its_module(cells_of, quantized, scheme, tmp_path):
    narrow, wide = cells_of(
        *(edited(quantized / scheme, tmp_path / str(x), schemes.input_scale_times(UP, x)) for x in (0.2, 50))
    )
    assert narrow.failed and f"{UP}.weight has an input scale that clips" in narrow.reason
    assert wide.failed and f"{UP}.weight has an input scale that is far too wide" in wide.reason


@pytest.mark.slow
def test_calibration_that_does_clearly_worse_than_rounding_fails(cells_of, quantized, tmp_path):
    def move_by_a_step(tensors):
        import torch

        steps = tensors[f"{UP}.weight"]
        moves = torch.randint(-1, 2, steps.shape, generator=torch.Generator().manual_seed(0))
        tensors[f"{UP}.weight"] = (steps + moves).clamp(-128, 127).to(steps.dtype)

    (cell,) = cells_of(edited(quantized / "W8A8", tmp_path / "worse", move_by_a_step))
    assert cell.failed and f"{UP}.weight errs" in cell.reason and "times as much as plain rounding" in cell.reason


@pytest.mark.slow
def test_a_row_that_is_lost_is_seen_among_moved_weights(cells_of, quantized, tmp_path):
    (cell,) = cells_of(edited(quantized / "GPTQ", tmp_path / "row", lambda x: x[f"{UP}.weight_scale"][7].zero_()))
    assert cell.failed and f"{UP}.weight has one wrong row, number 7" in cell.reason


@pytest.mark.slow
def test_rotations_are_named_and_never_pass(call, source, quantized):
    done = call("check", source, quantized / "rotated")
    assert done.returncode == 3 and "compressed-tensors with rotations" in " ".join(done.stdout.split())


@pytest.mark.slow
def test_a_quantized_reference_is_dequantized_and_the_report_says_so(call, quantized):
    done = call("check", quantized / "W4A16", "--engine", "transformers")
    assert done.returncode == 0 and "dequantized" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_a_streamed_folder_gets_the_same_verdicts(run, source, quantized):
    variant = {"backend": "transformers", "path": str(quantized / "FP8"), "dtypes": ["float32", "int8"]}
    cells = run({"model": str(source)}, {"x": variant | {"load": {"stream": True}}}, inputs={"long_cap": 128}).cells
    assert [cell.verdict for cell in cells] == ["pass", "pass"]
